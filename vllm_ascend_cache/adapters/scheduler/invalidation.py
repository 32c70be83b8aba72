"""Empties the device's prefix cache while requests run, which vLLM's own reset refuses to do."""

from collections.abc import Iterable

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.upstream import compat, patches


class Invalidator:
    """Requests that hold blocks go on with them. Nothing that they compute from those is cached."""

    def __init__(self, manager: KVCacheManager, queue: RetentionQueue | None) -> None:
        self._manager = manager
        self._queue = queue
        # The requests that cache nothing: until they give up their blocks, and until they end.
        self.suspended: set[Request] = set()
        self._never_cached: set[Request] = set()
        # An encoder has no group at all.
        groups = manager.coordinator.single_type_managers
        is_plain = list(map(type, groups)) == [FullAttentionManager] and compat.hashes_whole_blocks(manager)
        # By request id, for a cache that takes in nothing but whole blocks of attention.
        self._num_cached_blocks = groups[0].num_cached_block if is_plain else {}
        self._block_size = groups[0].block_size if is_plain else 1
        self._cache_blocks = patches.replace(manager.coordinator, "cache_blocks", self._cache_trusted_blocks)

    def invalidate(self, requests: Iterable[Request]) -> None:
        """`requests` are all that the scheduler has."""
        pool = self._manager.block_pool
        if pool.get_num_free_blocks() == pool.num_gpu_blocks - 1:
            self._manager.reset_prefix_cache()
            return
        self._manager.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})
        if self._queue:
            self._queue.clear()
        self.suspended.update(one for one in requests if one.num_computed_tokens and not one.is_finished())

    def never_cache(self, request: Request) -> None:
        tables = self._manager.get_block_ids(request.request_id) if request.num_computed_tokens else ()
        self._manager.evict_blocks({block_id for table in tables for block_id in table})
        self._never_cached.add(request)

    def blocks_freed(self, request: Request) -> None:
        """It was preempted, or has ended."""
        self.suspended.discard(request)
        if request.is_finished():
            self._never_cached.discard(request)

    def _cache_trusted_blocks(self, request: Request, num_computed_tokens: int) -> None:
        # Every running request makes this call in every step. Passing on only those that fill a block pays for it.
        if num_computed_tokens // self._block_size <= self._num_cached_blocks.get(request.request_id, -1):
            return
        if request not in self.suspended and request not in self._never_cached:
            self._cache_blocks(request, num_computed_tokens)
