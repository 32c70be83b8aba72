"""What this line's scheduler gets wrong about requests that a connector loads, and a later one's gets right."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.adapters.scheduler.pool import holds_state
from vllm_ascend_cache.upstream import patches

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Scheduler
else:
    _Scheduler = object


class RestoreFixesBefore030(_Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allocate_computed_blocks = patches.replace(
            self.kv_cache_manager.coordinator, "allocate_new_computed_blocks", self._touch_then_allocate
        )
        if hasattr(self, "_disable_preemption"):
            # vllm-ascend sets it on a prefill instance, for connectors that cannot send a preempted request's blocks.
            # Ours can, and without preemption a full pool never drains.
            patches.replace(self, "_disable_preemption", False)

    def _touch_then_allocate(self, new_computed_blocks: Sequence[Sequence[KVCacheBlock]], **kwargs: Any) -> None:
        """Stock goes group by group, so the blocks for one group's load could be another group's idle hits."""
        pool, groups = self.kv_cache_manager.block_pool, self.kv_cache_manager.coordinator.single_type_managers
        later_groups = zip(groups[1:], new_computed_blocks[1:], strict=True)
        # A load replaces the states that the device hit.
        hits = [block for group, table in later_groups if not holds_state(group) for block in table]
        if not kwargs["num_external_computed_tokens"] or not hits:
            return self._allocate_computed_blocks(new_computed_blocks=new_computed_blocks, **kwargs)
        pool.touch(hits)
        self._allocate_computed_blocks(new_computed_blocks=new_computed_blocks, **kwargs)
        return pool.free_blocks(hits)


class RestoreFixesBefore035(_Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loaded: list[Request] = []
        # Those of them that this step has yet to come to.
        self._next_loaded: list[Request] = []

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> object:
        self._loaded = [request for request in self._loaded if self._is_loaded_and_waits(request)]
        self._next_loaded = self._loaded[::-1]
        return super().schedule(*args, **kwargs)

    @override
    def _update_from_kv_xfer_finished(self, kv_connector_output: KVConnectorOutput) -> None:
        loaded = [self.requests[request_id] for request_id in kv_connector_output.finished_recving or ()]
        self._loaded += sorted(request for request in loaded if request not in self._loaded)
        super()._update_from_kv_xfer_finished(kv_connector_output)

    @override
    def _select_waiting_queue_for_scheduling(self) -> "RequestQueue | _LoadedFirst | None":
        """Stock keeps a loaded request, with its blocks, behind one that waits for those blocks."""
        if self._next_loaded:
            return _LoadedFirst(self._next_loaded, self.skipped_waiting)
        return super()._select_waiting_queue_for_scheduling()

    def _is_loaded_and_waits(self, request: Request) -> bool:
        if request.status is RequestStatus.WAITING_FOR_REMOTE_KVS:
            return request.request_id in self.finished_recving_kv_req_ids
        return request.num_computed_tokens > 0 and request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class _LoadedFirst:
    """The part of a queue that the scheduler uses, over requests that may be anywhere in `queue`."""

    def __init__(self, last_first: list[Request], queue: RequestQueue) -> None:
        self._requests = last_first
        self._queue = queue

    def peek_request(self) -> Request:
        return self._requests[-1]

    def pop_request(self) -> Request:
        self._queue.remove_request(self._requests[-1])
        return self._requests.pop()
