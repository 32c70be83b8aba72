"""The base for a mixin of the scheduler, whose real base vllm-ascend chooses at run time. mypy sees vLLM's class."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as SchedulerMixin
else:
    SchedulerMixin = object

__all__ = ["SchedulerMixin"]
