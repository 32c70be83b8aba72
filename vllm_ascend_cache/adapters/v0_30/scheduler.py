"""What the scheduler does from this line on, and the 310P model runners get wrong."""

from typing import TYPE_CHECKING, Any

from vllm_ascend_cache.adapters import patches
from vllm_ascend_cache.adapters.scheduler.pool import holds_state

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
