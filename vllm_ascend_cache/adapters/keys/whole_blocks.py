"""The hashes of a request's whole blocks, which are what the tiers, the events and the checkpoints deal in."""

from typing import NamedTuple

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.request import Request

from vllm_ascend_cache.kv_offload.layout import Tail


class WholeBlocks(NamedTuple):
    """With --prefix-match-unit, a request has a hash for each unit, and a block goes by that of its last."""

    size: int
    num_units: int = 1

    @classmethod
    def in_pool(cls, pool: BlockPool, size: int) -> "WholeBlocks":
        return cls(size, size // pool.hash_block_size)

    @classmethod
    def of(cls, manager: KVCacheManager) -> "WholeBlocks | None":
        """None if nothing is cached, or if groups of layers differ in their block size."""
        sizes = {group.block_size for group in manager.coordinator.single_type_managers}
        return cls.in_pool(manager.block_pool, sizes.pop()) if manager.enable_caching and len(sizes) == 1 else None

    def hashes(self, request: Request) -> list[BlockHash]:
        units = request.block_hashes
        return units if self.num_units == 1 else units[self.num_units - 1 :: self.num_units]

    def tails(self, request: Request, index: int, most_tokens: int) -> list[Tail]:
        """Where a hit of at most this many tokens could end inside the block at `index`, the longest first."""
        unit, first = self.size // self.num_units, index * self.num_units
        hashes = request.block_hashes[first : min(first + self.num_units - 1, most_tokens // unit)]
        return [Tail(end_hash, count * unit) for count, end_hash in enumerate(hashes, 1)][::-1]
