"""Tells listeners what the device's block pool does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from vllm_ascend_cache.upstream import compat, patches


@dataclass
class PoolListeners:
    """Each is called after the event."""

    touched: list[Callable[[Sequence[KVCacheBlock]], None]] = field(default_factory=list)
    # With the request, its table of blocks, the positions in it that were offered to the cache, and the group.
    cached: list[Callable[[Request, list[KVCacheBlock], range, int], None]] = field(default_factory=list)
    # With --prefix-match-unit: a request has cached the start of a block, and such hashes have moved to a copy.
    partly_cached: list[Callable[[Request, KVCacheBlock], None]] = field(default_factory=list)
    moved: list[Callable[[KVCacheBlock, KVCacheBlock], None]] = field(default_factory=list)
    # With the hash that the block had.
    evicted: list[Callable[[bytes], None]] = field(default_factory=list)
    reset: list[Callable[[], None]] = field(default_factory=list)

    def attach(self, pool: BlockPool) -> None:
        """Call once, at start-up. A method that nobody listens to stays as it is."""
        if self.touched:
            self._pool_touch = patches.replace(pool, "touch", self._touch)
        if self.cached:
            self._pool_cache_full_blocks = patches.replace(pool, "cache_full_blocks", self._cache_full_blocks)
        if self.partly_cached and not compat.is_before("0.30"):
            self._pool_cache_partial_block = patches.replace(pool, "cache_partial_block", self._cache_partial_block)
        if self.moved and not compat.is_before("0.30"):
            self._pool_move_block_hashes = patches.replace(pool, "move_block_hashes", self._move_block_hashes)
        if self.evicted:
            self._pool_evict = patches.replace(pool, "_maybe_evict_cached_block", self._evict)
        if self.reset:
            self._pool_reset = patches.replace(pool, "reset_prefix_cache", self._reset_prefix_cache)

    def _touch(self, blocks: Sequence[KVCacheBlock]) -> None:
        self._pool_touch(blocks)
        for listener in self.touched:
            listener(blocks)

    def _cache_full_blocks(
        self,
        request: Request,
        blocks: list[KVCacheBlock],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        **kwargs: Any,
    ) -> None:
        self._pool_cache_full_blocks(
            request, blocks, num_cached_blocks, num_full_blocks, block_size, kv_cache_group_id, **kwargs
        )
        for listener in self.cached:
            listener(request, blocks, range(num_cached_blocks, num_full_blocks), kv_cache_group_id)

    def _cache_partial_block(self, request: Request, block: KVCacheBlock, **kwargs: Any) -> object:
        key = self._pool_cache_partial_block(request, block, **kwargs)
        for listener in self.partly_cached:
            listener(request, block)
        return key

    def _move_block_hashes(self, source: KVCacheBlock, copy: KVCacheBlock) -> None:
        self._pool_move_block_hashes(source, copy)
        for listener in self.moved:
            listener(source, copy)

    def _evict(self, block: KVCacheBlock) -> bool:
        key = block.block_hash
        was_cached = self._pool_evict(block)
        if was_cached and key:
            for listener in self.evicted:
                listener(key)
        return was_cached

    def _reset_prefix_cache(self) -> bool:
        if not self._pool_reset():
            return False
        for listener in self.reset:
            listener()
        return True
