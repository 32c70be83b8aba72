"""With MTP on a hybrid model, a prompt with one token left to compute gets wrong logits beside a decode.

Stock pads that token with made-up drafts, and a recurrent layer then goes on from the wrong state.

Lines: 0.30, 0.35.
"""

from typing import Any

from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.mixins import SchedulerMixin


class Fix(SchedulerMixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        is_hybrid = any(map(compat.holds_state, self.kv_cache_manager.coordinator.single_type_managers))
        if is_hybrid and self.num_spec_tokens and self.dynamic_sd_lookup is None:
            # It does not pad when the number of drafts depends on the batch's size. This is the same for each size.
            patches.replace(self, "dynamic_sd_lookup", [self.num_spec_tokens] * (self.max_num_running_reqs + 1))
