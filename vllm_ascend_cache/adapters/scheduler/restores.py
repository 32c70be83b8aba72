"""The scheduler's part in restores from the tiers: who waits, who goes first, and who gives up."""

from typing import TYPE_CHECKING, cast

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.adapters.events.publisher import KVEventPublisher
from vllm_ascend_cache.adapters.scheduler.eraser import Eraser, Standing
from vllm_ascend_cache.adapters.scheduler.invalidation import Invalidator
from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.adapters.scheduler.watched_pool import PoolListeners
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.kv_offload.scheduler.prefetch_queue import QueueOrder
from vllm_ascend_cache.kv_offload.scheduler.request_state import RequestTierState
from vllm_ascend_cache.request_options import RequestOptions
from vllm_ascend_cache.scheduling.order import PREEMPTIONS_FOR_RIGHT_OF_WAY
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.connector.connector import AscendCacheConnector

# A refusal can be due to the step itself, or to one that is still in flight.
_STEPS_FOR_A_STALL = 3


class NoRestores:
    """What the scheduler asks of the tiers, with the answers of an engine that has none."""

    @property
    def has_work(self) -> bool:
        """Whether it needs steps even with no request."""
        return False

    def add(self, request: Request, options: RequestOptions) -> Standing:
        return Standing()

    def state_of(self, request: Request) -> RequestTierState | None:
        return None

    def is_parked(self, request: Request) -> bool:
        return False

    def before_step(self) -> list[Request]:
        """Take the I/O threads' results. Returns the requests whose salt has been erased meanwhile."""
        return []

    def after_step(self, refused: Request | None) -> None:
        """`refused` is the waiting request that found no room."""

    def preempted(self, request: Request) -> None:
        """It has just lost its blocks."""

    def abandon_all(self) -> None:
        """Every request that holds blocks for a load lets go of them."""

    def drop_abandoned_loads(self, output: KVConnectorOutput) -> None:
        """Hide from vLLM the ends of loads that their requests no longer wait for."""

    def weights_changed(self) -> None:
        """What the tiers hold is of no more use."""

    def follow_invalidation(self) -> None:
        """The device must lose what the tiers have lost, or it would hit those blocks and store them again."""


class Restores(NoRestores):
    """A restore is an optimisation. Whenever it cannot go on, the request lets go of its blocks and computes."""

    def __init__(
        self,
        scheduler: Scheduler,
        invalidator: Invalidator,
        listeners: PoolListeners,
        queue: RetentionQueue | None,
        events: KVEventPublisher | None,
    ) -> None:
        self._scheduler, self._invalidator = scheduler, invalidator
        self._connector = cast("AscendCacheConnector", scheduler.connector)
        self._connector.events = events
        self._eraser = Eraser(scheduler.kv_cache_manager, listeners, queue, lambda request: self.state_of(request).tag)
        self._followed = Erasures()
        # 0.35 holds freed blocks back in case a load overtakes a step in flight, and cannot then force a reset.
        # Our loads wait for the device.
        scheduler.defer_block_free = False
        if queue:
            queue.sorts_blocks = True
        # The ids of requests that have let go of the blocks that a load is still filling.
        self.abandoned_loads: set[str] = set()
        # Nobody overtakes a request that is preempted again and again. While it waits for the tiers, later ones
        # would evict what it has computed, and two that did so to each other would never end.
        self._have_right_of_way: list[Request] = []
        self._last_to_admit: QueueOrder | None = None
        self._num_stalled_steps = self._num_suspended = self._generation = 0

    @property
    def has_work(self) -> bool:
        latest = self._connector.side.tiers.erasures.latest
        return self._is_copying or self._eraser.is_busy or (latest is not self._followed and latest.erases_anything)

    @property
    def _is_copying(self) -> bool:
        return self._connector.has_pending_push_work()

    def add(self, request: Request, options: RequestOptions) -> Standing:
        return self._connector.side.add(request, options)

    def state_of(self, request: Request) -> RequestTierState:
        return self._connector.side.states[request.request_id]

    def is_parked(self, request: Request) -> bool:
        if request.num_computed_tokens:
            return False
        last = self._last_to_admit
        return self._connector.side.is_waiting(request) or (last is not None and self._order_of(request) > last)

    def before_step(self) -> list[Request]:
        tiers = self._connector.side.tiers
        # This is read first, so that the poll follows any reset in it.
        erasures = tiers.erasures.latest
        tiers.poll()
        self.follow_invalidation()
        self._have_right_of_way = [one for one in self._have_right_of_way if one.status is RequestStatus.PREEMPTED]
        self._last_to_admit = min(map(self._order_of, self._have_right_of_way), default=None)
        erased = [] if erasures is self._followed else self._follow(erasures)
        self._eraser.advance()
        return erased

    def after_step(self, refused: Request | None) -> None:
        if refused is None or self._scheduler.running or self._is_copying:
            self._num_stalled_steps = 0
            return
        self._num_stalled_steps += 1
        if self._num_stalled_steps >= _STEPS_FOR_A_STALL:
            self._num_stalled_steps = 0
            self._end_stall(refused)

    def preempted(self, request: Request) -> None:
        if request.num_preemptions >= PREEMPTIONS_FOR_RIGHT_OF_WAY:
            self._have_right_of_way.append(request)

    def abandon_all(self) -> None:
        self._connector.side.jobs.finish_before_next_step()
        for request in self._restoring_requests():
            self._let_go(request)

    def drop_abandoned_loads(self, output: KVConnectorOutput) -> None:
        if loaded := output.finished_recving:
            output.finished_recving = loaded - self.abandoned_loads
            self.abandoned_loads -= loaded

    def weights_changed(self) -> None:
        logger.warning("The weights have changed. KV that is stored from now on serves this engine alone.")
        self._connector.side.weights_changed()
        self.follow_invalidation()

    def follow_invalidation(self) -> None:
        if self._generation != (generation := self._connector.side.tiers.generation):
            self._invalidator.invalidate(self._scheduler.requests.values())
            self._generation = generation
        # The operator is told of each change in the number of requests that this keeps from caching.
        before, self._num_suspended = self._num_suspended, len(self._invalidator.suspended)
        if self._num_suspended == before:
            return
        self._connector.side.tiers.metrics.set(suspended_requests=self._num_suspended)
        if self._num_suspended > before:
            logger.info(
                "KV caching is suspended for %d request(s) that began before the caches were emptied. "
                "New requests use the tiers as usual.",
                self._num_suspended,
            )
        elif not self._num_suspended:
            logger.info("KV caching is no longer suspended for any request.")

    def _follow(self, erasures: Erasures) -> list[Request]:
        self._followed = erasures
        if not erasures.erases_anything:
            return []
        erased = map(self._scheduler.requests.get, self._connector.side.disable_erased(erasures))
        self._eraser.start(erasures, self._connector.side.tiers)
        return [request for request in erased if request and not request.is_finished()]

    def _order_of(self, request: Request) -> QueueOrder:
        return self.state_of(request).order

    def _restoring_requests(self) -> list[Request]:
        """Those that hold device blocks for a load, and have not run since. An aborted one holds them to its end."""
        started = (one for one in self._scheduler.requests.values() if one.num_computed_tokens and not one.resumable)
        return [request for request in started if request.status is not RequestStatus.RUNNING]

    def _end_stall(self, refused: Request) -> None:
        """Nothing runs and nothing is being copied, so no block will come free unless a restore gives way."""
        request = max(self._restoring_requests(), key=self._order_of, default=refused)
        self.state_of(request).compute_instead()
        if request.num_computed_tokens and not request.resumable:
            logger.debug("Request %s has no room to go on from its restored blocks, and computes.", request.request_id)
            self._let_go(request)

    def _let_go(self, request: Request) -> None:
        """Free the blocks of a restoring request, and make it an ordinary waiting one."""
        scheduler, request_id = self._scheduler, request.request_id
        scheduler.kv_cache_manager.free(request)
        self._invalidator.blocks_freed(request)
        request.num_computed_tokens = 0
        if request.is_finished():
            return
        if request_id in scheduler.finished_recving_kv_req_ids:
            scheduler.finished_recving_kv_req_ids.remove(request_id)
        elif request.status is RequestStatus.WAITING_FOR_REMOTE_KVS:
            self.abandoned_loads.add(request_id)
        request.status = RequestStatus.PREEMPTED if request.num_preemptions else RequestStatus.WAITING
        compat.forget_restore(scheduler, request)
