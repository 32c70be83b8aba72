"""Lets a waiting request be passed over at no cost, as vLLM does while a grammar compiles."""

from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.upstream.patches import overridden

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.scheduler.block_manager import BlockManagerMixin as _Scheduler
else:
    _Scheduler = object

_UNBLOCKED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class ParkingMixin(_Scheduler):
    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return super()._handle_blocked_waiting_request(request) and not self.is_parked(request)


class OldParkingMixin(_Scheduler):
    """Before 0.35, the scheduler asks only about requests whose status says that they are blocked."""

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if not self.parks_requests:
            return super().schedule(*args, **kwargs)
        with overridden(self, "_is_blocked_waiting_status", lambda status: True):
            return super().schedule(*args, **kwargs)

    @override
    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        is_unblocked = request.status in _UNBLOCKED or super()._try_promote_blocked_waiting_request(request)
        return is_unblocked and not self.is_parked(request)
