"""A load can be given a block that the same request hits on the device, and overwrites it.

Stock goes group by group, so the blocks for one group's load can be the idle hits of a later group.

Lines: 0.23.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlock

from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.mixins import SchedulerMixin


class Fix(SchedulerMixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allocate_computed_blocks = patches.replace(
            self.kv_cache_manager.coordinator, "allocate_new_computed_blocks", self._touch_then_allocate
        )

    def _touch_then_allocate(self, new_computed_blocks: Sequence[Sequence[KVCacheBlock]], **kwargs: object) -> None:
        pool, groups = self.kv_cache_manager.block_pool, self.kv_cache_manager.coordinator.single_type_managers
        later_groups = zip(groups[1:], new_computed_blocks[1:], strict=True)
        # A load replaces the states that the device hit.
        hits = [block for group, table in later_groups if not compat.holds_state(group) for block in table]
        if not kwargs["num_external_computed_tokens"] or not hits:
            return self._allocate_computed_blocks(new_computed_blocks=new_computed_blocks, **kwargs)
        pool.touch(hits)
        self._allocate_computed_blocks(new_computed_blocks=new_computed_blocks, **kwargs)
        return pool.free_blocks(hits)
