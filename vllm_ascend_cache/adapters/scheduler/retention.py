"""Puts the retention policy in charge of the device pool's free blocks."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from operator import attrgetter
from typing import cast

from typing_extensions import override
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import (
    BlockHash,
    BlockHashWithGroupId,
    FreeKVCacheBlockQueue,
    KVCacheBlock,
    get_block_hash,
    get_group_id,
    make_block_hash_with_group_id,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.keys.whole_blocks import WholeBlocks
from vllm_ascend_cache.adapters.scheduler.watched_pool import PoolListeners
from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.settings import Settings
from vllm_ascend_cache.upstream import compat, patches


@patches.checked
class RetentionQueue(FreeKVCacheBlockQueue):
    """Hands out blank blocks, then spare ones, then the policy's victims.

    A spare block can still be hit but is not worth keeping: a second copy, a transient state, or one
    that vLLM has demoted. The linked list still holds every free block, for the code that reads its pointers.

    Only the order of reuse is decided here. Hashes and reference counts stay with vLLM, so no
    mistake in this class can produce a wrong hit.
    """

    @classmethod
    def take_over(cls, manager: KVCacheManager, listeners: PoolListeners, options: Settings) -> "RetentionQueue | None":
        """For a pool that has cached nothing yet. None if it never will."""
        # vLLM keeps one block as a placeholder.
        num_blocks = manager.block_pool.num_gpu_blocks - 1
        if not (manager.enable_caching and num_blocks):
            return None
        queue = cls(
            manager, RetentionPolicy(options.retention_policy, num_blocks, priority_share=options.priority_share)
        )
        patches.replace(manager.block_pool, "free_block_queue", queue)
        listeners.touched.append(queue._touched)
        listeners.cached.append(queue._cached)
        listeners.reset.append(queue.clear)
        return queue

    def __init__(self, manager: KVCacheManager, policy: RetentionPolicy[bytes]) -> None:
        self.policy = policy
        self.num_spares_evicted = 0
        # Victims come tail first, and a copier can merge neighbouring blocks only if they ascend.
        self.sorts_blocks = False
        # Given the position of a state that a request has cached, those of its states that are not worth keeping.
        self.transient_states: Callable[[Request, int], list[int]] = lambda request, position: []
        self._manager = manager
        self._pool = pool = manager.block_pool
        super().__init__(pool.free_block_queue.get_all_free_blocks())

        groups = manager.coordinator.single_type_managers
        self._block_sizes = [group.block_size for group in groups]
        attention = [index for index, group in enumerate(groups) if isinstance(group, FullAttentionManager)]
        # States follow this group's blocks. In a model with no attention they are ranked like any other block.
        self._leading_group = attention[:1]
        self._state_groups = {index for index, group in enumerate(groups) if attention and compat.holds_state(group)}
        self._forget_contents()

    @property
    def num_blank_blocks(self) -> int:
        return len(self._blank)

    @property
    def has_states(self) -> bool:
        return bool(self._state_groups)

    @property
    def has_attention(self) -> bool:
        return bool(self._leading_group)

    def holds(self, block_hash: BlockHash) -> bool:
        """Whether an attention block is cached."""
        return bool(self._pool.get_cached_block(block_hash, self._leading_group))

    def has_seen(self, block_hash: BlockHash) -> bool:
        """Whether an attention block has been cached, even if it was evicted since."""
        return self.policy.has_seen(make_block_hash_with_group_id(block_hash, self._leading_group[0]))

    def prioritize(self, request: Request, priority: int, ttl: float) -> None:
        """Give a priority to every cached block that `request` holds. Its states inherit it."""
        groups = self._manager.get_blocks(request.request_id).blocks
        tables = [table for index, table in enumerate(groups) if index not in self._state_groups]
        blocks = [block for block in chain.from_iterable(zip_longest(*tables)) if block and block.block_hash]
        self._use([block for block in blocks if self._key_of[block.block_id] is not block.block_hash])
        self.policy.prioritize(_keys(blocks), priority, ttl)

    def clear(self) -> None:
        """No block has a hash any more."""
        self.policy.clear()
        self._forget_contents()

    # What the pool asks of its queue.

    @override
    def popleft(self) -> KVCacheBlock:
        if not self.num_free_blocks:
            raise ValueError("No free blocks available")
        return self.popleft_n(1)[0]

    @override
    def popleft_n(self, n: int) -> list[KVCacheBlock]:
        blocks: list[KVCacheBlock] = []
        while len(blocks) < n and self._blank:
            blocks.append(self._blank.popitem()[1])
        while len(blocks) < n and self._spare:
            blocks.append(self._spare.popitem(last=False)[1])
            self.num_spares_evicted += 1
        if len(blocks) < n:
            blocks += map(self._block_of.pop, self.policy.evict(n - len(blocks)))
        unlink, key_of = super().remove, self._key_of
        for block in blocks:
            unlink(block)
            key_of[block.block_id] = None
            self._transient.discard(block.block_id)
        if self.sorts_blocks:
            blocks.sort(key=attrgetter("block_id"))
        return blocks

    @override
    def remove(self, block: KVCacheBlock) -> None:
        """Every caller goes on to `touch` the block or to put it back, which is when the policy hears of it."""
        super().remove(block)
        self._spare.pop(block.block_id, None)
        if block.block_hash is None:
            self._blank.pop(block.block_id, None)
            self._unbind(block)

    @override
    def append(self, block: KVCacheBlock) -> None:
        self.append_n([block])

    @override
    def append_n(self, blocks: list[KVCacheBlock]) -> None:
        cached = self._take_blank(blocks)
        if not cached:
            return
        super().append_n(cached)
        keys, states = [], []
        for block, key in zip(cached, _keys(cached), strict=True):
            if self._state_groups and get_group_id(key) in self._state_groups:
                states.append((block, key))
            elif self._key_of[block.block_id] is key or self._adopt(block, key):
                keys.append(key)
        self.policy.release(keys)
        for block, key in states:
            self._follow_prefix(block, key)

    def prepend_n(self, blocks: list[KVCacheBlock]) -> None:
        cached = self._take_blank(blocks)
        super().append_n(cached)
        for block in cached:
            self._make_spare(block)

    def insert_before_cached(self, blocks: list[KVCacheBlock]) -> None:
        """0.35 demotes the states that a conversation has left behind. A priority overrules that."""
        for block in blocks:
            if self._has_priority(block):
                self.append_n([block])
            else:
                self.prepend_n([block])

    # What the pool does without telling its queue.

    def _touched(self, blocks: Sequence[KVCacheBlock]) -> None:
        if self._transient:
            self._transient.difference_update(block.block_id for block in blocks)
        self._use([block for block in blocks if block.block_hash is not None])

    def _cached(self, request: Request, table: list[KVCacheBlock], indices: range, group: int) -> None:
        if group in self._state_groups:
            for index in indices:
                for position in self.transient_states(request, index + 1) if table[index].block_hash else ():
                    self._mark_transient(request, table, position, group)
            return
        start, stop = indices.start, indices.stop
        answer_start = min(max(start, request.num_prompt_tokens // self._block_sizes[group]), stop)
        self._use([block for block in table[start:answer_start] if block.block_hash is not None])
        self._use([block for block in table[answer_start:stop] if block.block_hash is not None], is_answer=True)

    # Which block stands for which of the policy's keys.

    def _forget_contents(self) -> None:
        # By block id. The last is reused first.
        self._blank = {block.block_id: block for block in reversed(self.get_all_free_blocks())}
        self._spare: OrderedDict[int, KVCacheBlock] = OrderedDict()
        # The ids of transient states, which a hit makes worth keeping.
        self._transient: set[int] = set()
        # Two views of one relation. vLLM may change a block's hash at any time, so the key is kept apart from it.
        self._block_of: dict[bytes, KVCacheBlock] = {}
        self._key_of: list[bytes | None] = [None] * self._pool.num_gpu_blocks

    def _use(self, blocks: Sequence[KVCacheBlock], is_answer: bool = False) -> None:
        if blocks:
            keys = _keys(blocks)
            for block, key in zip(blocks, keys, strict=True):
                if self._key_of[block.block_id] is not key:
                    self._bind(block, key)
            self.policy.use(keys, is_answer=is_answer)

    def _bind(self, block: KVCacheBlock, key: bytes) -> None:
        if self._key_of[block.block_id] is not None:
            self._unbind(block)
        copy = self._block_of.get(key)
        if copy is not None:
            self._key_of[copy.block_id] = None
            if copy.ref_cnt == 0:
                self._spare[copy.block_id] = copy
        self._spare.pop(block.block_id, None)
        self._block_of[key] = block
        self._key_of[block.block_id] = key

    def _unbind(self, block: KVCacheBlock) -> None:
        key = self._key_of[block.block_id]
        if key is not None:
            self._key_of[block.block_id] = None
            del self._block_of[key]
            self.policy.discard((key,))

    def _adopt(self, block: KVCacheBlock, key: bytes) -> bool:
        """Let a freed block stand for its hash, unless a copy that is still in use does."""
        copy = self._block_of.get(key)
        if copy is not None and copy.ref_cnt:
            self._make_spare(block)
            return False
        self._use((block,))
        return True

    def _make_spare(self, block: KVCacheBlock) -> None:
        self._unbind(block)
        self._spare[block.block_id] = block

    def _take_blank(self, blocks: Sequence[KVCacheBlock]) -> list[KVCacheBlock]:
        """Take in those of these freed blocks that hold nothing, and return the others."""
        blank = [block for block in blocks if block.block_hash is None]
        if blank:
            super().prepend_n(blank)
            for block in reversed(blank):
                self._unbind(block)
                self._blank[block.block_id] = block
        return [block for block in blocks if block.block_hash is not None]

    def _has_priority(self, block: KVCacheBlock) -> bool:
        leader = self._leader(block.block_hash) if block.block_hash else None
        return bool(leader and leader.block_hash and self.policy.priority_of(leader.block_hash))

    def _leader(self, state: BlockHashWithGroupId) -> KVCacheBlock | None:
        """The last attention block of the prefix that `state` completes."""
        found = self._pool.get_cached_block(get_block_hash(state), self._leading_group)
        return found[0] if found else None

    def _mark_transient(self, request: Request, table: list[KVCacheBlock], position: int, group: int) -> None:
        if table[position - 1].block_hash is not None:
            self._transient.add(table[position - 1].block_id)
            return
        hashes = WholeBlocks.in_pool(self._pool, self._block_sizes[group]).hashes(request)
        if (idle := self._pool.get_cached_block(hashes[position - 1], [group])) and not idle[0].ref_cnt:
            self._make_spare(idle[0])

    def _follow_prefix(self, state: KVCacheBlock, key: BlockHashWithGroupId) -> None:
        leader = None if state.block_id in self._transient else self._leader(key)
        if leader is None or leader.block_hash is None:
            self._make_spare(state)
            return
        if leader.ref_cnt and leader.block_hash not in self._block_of:
            # --prefix-match-unit also caches partly filled blocks, which `cache_full_blocks` does not see.
            self._use((leader,))
        if self._key_of[state.block_id] is not key:
            self._bind(state, key)
        self.policy.follow(key, leader.block_hash)


def _keys(cached: Sequence[KVCacheBlock]) -> list[BlockHashWithGroupId]:
    return cast("list[BlockHashWithGroupId]", [block.block_hash for block in cached])
