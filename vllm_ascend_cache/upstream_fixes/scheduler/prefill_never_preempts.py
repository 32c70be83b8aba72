"""A prefill instance never preempts, so it hangs once its pool is full.

vllm-ascend does that for connectors that cannot send a preempted request's blocks. Ours can.

Lines: 0.23.
"""

from typing import Any

from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.mixins import SchedulerMixin


class Fix(SchedulerMixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Only some of vllm-ascend's schedulers have this switch.
        if hasattr(self, "_disable_preemption"):
            patches.replace(self, "_disable_preemption", False)
