"""What this line's scheduler gets wrong on a 310P. 0.35's pads drafts in the same way."""

from typing import TYPE_CHECKING, Any

from typing_extensions import override

from vllm_ascend_cache.adapters.scheduler.pool import holds_state
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.our_config import hiding_our_connector

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Scheduler
else:
    _Scheduler = object


class DraftPaddingFix(_Scheduler):
    """Stock pads a prompt's last token with made-up drafts. A recurrent layer then goes on from the wrong state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        is_hybrid = any(map(holds_state, self.kv_cache_manager.coordinator.single_type_managers))
        if is_hybrid and self.num_spec_tokens and self.dynamic_sd_lookup is None:
            # It does not pad when the number of drafts depends on the batch's size. This is the same for each size.
            patches.replace(self, "dynamic_sd_lookup", [self.num_spec_tokens] * (self.max_num_running_reqs + 1))


class StandaloneFix(_Scheduler):
    """On 0.30, vllm-ascend takes an engine with any connector that loads for a decode instance.

    Such a one does not end a hybrid prompt's chunks at blocks, and so caches states under the wrong position.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.kv_cache_config.kv_cache_groups) > 1:
            patches.replace(self.kv_cache_manager.coordinator, "skips_eagle_block_drop", True)

    @override
    def _mamba_block_aligned_split(self, *args: Any, **kwargs: Any) -> int:
        with hiding_our_connector(self.vllm_config):
            return super()._mamba_block_aligned_split(*args, **kwargs)
