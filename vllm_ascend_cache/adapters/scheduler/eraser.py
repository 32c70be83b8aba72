"""Drops an erased tenant's blocks from the device, the host and the KV events, a bounded number in each step.

Nothing depends on its speed: the tenant's later requests have other hashes, so none can hit those blocks.
"""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.adapters.scheduler.watched_pool import PoolListeners
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import Tag

# A piece of work takes about as long as dropping one block.
PIECES_PER_STEP = 1000


class Standing(NamedTuple):
    """What the erasures mean for a new request."""

    # When its salt was last erased, or 0.
    erased_at: int = 0
    # False while an erasure of its salt could have gone unseen.
    may_hit: bool = True
    # Its prefill, on another instance, came before an erasure. Or a later erasure of its salt could never be known.
    is_erased: bool = False


class Eraser:
    def __init__(
        self,
        manager: KVCacheManager,
        listeners: PoolListeners,
        queue: RetentionQueue | None,
        tag_of: Callable[[Request], Tag],
    ) -> None:
        self._pool, self._queue, self._tag_of = manager.block_pool, queue, tag_of
        # By block id: the hash that a salted request last gave the block, and that request's tag.
        self._salted: dict[int, tuple[bytes, Tag]] = {}
        self._work: Iterator[None] | None = None
        listeners.cached.append(self._cached)
        listeners.partly_cached.append(lambda request, block: self._note(request, [block]))
        listeners.moved.append(self._moved)

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    def start(self, erasures: Erasures, tiers: TierManager) -> None:
        self._work = chain(self._erase_from_the_device(erasures), tiers.erase(erasures))

    def advance(self) -> None:
        if self._work and len(list(islice(self._work, PIECES_PER_STEP))) < PIECES_PER_STEP:
            self._work = None

    def _cached(self, request: Request, table: list[KVCacheBlock], indices: range, group: int) -> None:
        self._note(request, table[indices.start : indices.stop])

    def _note(self, request: Request, blocks: list[KVCacheBlock]) -> None:
        if request.cache_salt and (tag := self._tag_of(request)).is_salted:
            for block in blocks:
                if block.block_hash:
                    self._salted[block.block_id] = block.block_hash, tag

    def _moved(self, source: KVCacheBlock, copy: KVCacheBlock) -> None:
        if noted := self._salted.get(source.block_id):
            self._salted[copy.block_id] = noted

    def _erase_from_the_device(self, erasures: Erasures) -> Iterator[None]:
        for block_id in list(self._salted):
            block, (block_hash, tag) = self._pool.blocks[block_id], self._salted[block_id]
            if erasures.covers(tag):
                del self._salted[block_id]
                if block.block_hash == block_hash:
                    self._evict(block)
            yield

    def _evict(self, block: KVCacheBlock) -> None:
        self._pool.evict_blocks({block.block_id})
        # As a blank block, it is among the first to be overwritten.
        if self._queue and not block.ref_cnt:
            self._queue.remove(block)
            self._queue.append(block)
