"""What a scheduler that has our connector does for the tiers."""

import logging
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.adapters.connector.scheduler_side import SchedulerSide
from vllm_ascend_cache.kv_offload.scheduler.prefetch_queue import QueueOrder
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.scheduler.cache_options import CacheOptionsMixin as _Scheduler
else:
    _Scheduler = object

logger = logging.getLogger("vllm.ascend_cache")

# A refusal can be due to the step itself, or to one that is still in flight.
_STEPS_FOR_A_STALL = 3
_PREEMPTIONS_FOR_RIGHT_OF_WAY = 2


class TieredScheduler(_Scheduler):
    """A restore is an optimisation. Whenever it cannot go on, the request lets go of its blocks and computes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parks_requests = True
        # 0.35 holds freed blocks back in case a load overtakes a step in flight, and cannot then force a reset.
        # Our loads wait for the device.
        self.defer_block_free = False
        if self.retention_queue:
            self.retention_queue.sorts_blocks = True
        # The ids of requests that have let go of the blocks that a load is still filling.
        self._abandoned_loads: set[str] = set()
        # Nobody overtakes a request that is preempted again and again. While it waits for the tiers, later ones
        # would evict what it has computed, and two that did so to each other would never end.
        self._have_right_of_way: list[Request] = []
        self._last_rank_to_admit: QueueOrder | None = None
        self._num_stalled_steps = 0
        self._num_suspended = 0
        self._generation = 0

    @property
    def tier_side(self) -> SchedulerSide:
        return self.connector.side

    @override
    def has_requests(self) -> bool:
        # Or 0.23 would go idle with its last stores unfinished.
        return super().has_requests() or self.connector.has_pending_push_work()

    @override
    def is_parked(self, request: Request) -> bool:
        if request.num_computed_tokens:
            return False
        side, last = self.connector.scheduler_side, self._last_rank_to_admit
        if side.is_waiting(request) or super().is_parked(request):
            return True
        return last is not None and side.rank_of(request) > last

    @override
    def bar_from_tiers(self, request: Request) -> None:
        self.tier_side.disable(request)

    @override
    def num_blocks_in_tiers(self, request: Request) -> int:
        return self.tier_side.requests[request.request_id].num_known_blocks

    @override
    def hits_in_tiers(self, request: Request) -> dict[str, int]:
        state = self.tier_side.requests.get(request.request_id)
        return dict.fromkeys(self.tier_side.tiers.names, 0) | (state.hits if state else {})

    @override
    def checkpoints_placed(self, request: Request, block_hashes: set[bytes]) -> None:
        self.tier_side.requests[request.request_id].transient_states.checkpoints = block_hashes

    @override
    def weights_changed(self) -> None:
        super().weights_changed()
        logger.warning("The weights have changed. KV that is stored from now on serves this engine alone.")
        self.tier_side.weights_changed()
        self._follow_invalidation()

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self.check_weights()
        self.tier_side.tiers.poll()
        self._follow_invalidation()
        for request in filter(None, map(self.requests.get, self.tier_side.follow_erasures())):
            compat.stop_reading_prefix_cache(request)
            self.invalidator.never_cache(request)
        self._have_right_of_way = [one for one in self._have_right_of_way if one.status is RequestStatus.PREEMPTED]
        self._last_rank_to_admit = min(map(self.tier_side.rank_of, self._have_right_of_way), default=None)
        step = super().schedule(*args, **kwargs)
        refused = self.admission_gate.refused
        is_stalled = refused is not None and not self.running and not self.connector.has_pending_push_work()
        self._num_stalled_steps = self._num_stalled_steps + 1 if is_stalled else 0
        if self._num_stalled_steps >= _STEPS_FOR_A_STALL:
            self._num_stalled_steps = 0
            self._end_stall(refused)
        return step

    @override
    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        self.check_weights()
        if reset_running_requests:
            # The next step reuses blocks that copies in flight still read or fill.
            self.tier_side.must_flush = True
            for request in self._restoring_requests():
                self._let_go(request)
        try:
            return super().reset_prefix_cache(reset_running_requests, reset_connector)
        finally:
            self._follow_invalidation()

    @override
    def _build_kv_connector_meta(self, connector: KVConnectorBase_V1, step: SchedulerOutput) -> KVConnectorMetadata:
        # vLLM can offer a state when a step ends, then free its block and give it to another request in the next
        # step. Only after that does the connector get the offer, so it would store the other request's state.
        for request_id, offers in compat.offered_states(step).items():
            offers[:] = [offer for offer in offers if self._still_holds(request_id, *offer)]
        return super()._build_kv_connector_meta(connector, step)

    @override
    def _update_from_kv_xfer_finished(self, kv_connector_output: KVConnectorOutput) -> None:
        if abandoned := self._abandoned_loads.intersection(kv_connector_output.finished_recving or ()):
            self._abandoned_loads -= abandoned
            kv_connector_output.finished_recving = kv_connector_output.finished_recving - abandoned
        super()._update_from_kv_xfer_finished(kv_connector_output)

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        if request.num_preemptions >= _PREEMPTIONS_FOR_RIGHT_OF_WAY:
            self._have_right_of_way.append(request)

    @override
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> object:
        freed = super()._free_request(request, *args, **kwargs)
        # An idle engine takes no step that would show it.
        self._report_suspended()
        return freed

    def _still_holds(self, request_id: str, group: int, block_id: int, num_tokens: int) -> bool:
        """Whether that block is cached as the request's state after so many tokens."""
        pool, request = self.kv_cache_manager.block_pool, self.requests.get(request_id)
        index = num_tokens // pool.hash_block_size - 1
        # Streamed input can have cut the request short.
        if request is None or index >= len(request.block_hashes):
            return False
        return pool.blocks[block_id].block_hash == make_block_hash_with_group_id(request.block_hashes[index], group)

    def _follow_invalidation(self) -> None:
        """The device must lose what the tiers have lost, or it would hit those blocks and store them again."""
        if self._generation != self.tier_side.tiers.generation:
            self.invalidator.invalidate(self.requests.values())
            self._generation = self.tier_side.tiers.generation
        self._report_suspended()

    def _report_suspended(self) -> None:
        before, self._num_suspended = self._num_suspended, len(self.invalidator.suspended)
        if self._num_suspended == before:
            return
        self.tier_side.tiers.metrics.set(suspended_requests=self._num_suspended)
        if self._num_suspended > before:
            logger.info(
                "KV caching is suspended for %d request(s) that began before the caches were emptied. "
                "New requests use the tiers as usual.",
                self._num_suspended,
            )
        elif not self._num_suspended:
            logger.info("KV caching is no longer suspended for any request.")

    def _restoring_requests(self) -> list[Request]:
        """Those that hold device blocks for a load, and have not run since. An aborted one holds them to its end."""
        started = (one for one in self.requests.values() if one.num_computed_tokens and not one.resumable)
        return [request for request in started if request.status is not RequestStatus.RUNNING]

    def _end_stall(self, refused: Request) -> None:
        """Nothing runs and nothing is being copied, so no block will come free unless a restore gives way."""
        request = max(self._restoring_requests(), key=self.tier_side.rank_of, default=refused)
        self.tier_side.requests[request.request_id].compute_instead()
        if request.num_computed_tokens and not request.resumable:
            logger.debug("Request %s has no room to go on from its restored blocks, and computes.", request.request_id)
            self._let_go(request)

    def _let_go(self, request: Request) -> None:
        """Free the blocks of a restoring request, and make it an ordinary waiting one."""
        request_id = request.request_id
        self.kv_cache_manager.free(request)
        self.invalidator.blocks_freed(request)
        request.num_computed_tokens = 0
        if request.is_finished():
            return
        if request_id in self.finished_recving_kv_req_ids:
            self.finished_recving_kv_req_ids.remove(request_id)
        elif request.status is RequestStatus.WAITING_FOR_REMOTE_KVS:
            self._abandoned_loads.add(request_id)
        request.status = RequestStatus.PREEMPTED if request.num_preemptions else RequestStatus.WAITING
        compat.forget_restore(self, request)
