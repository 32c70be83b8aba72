"""Our scheduler. It overrides each of vLLM's methods once, and the body shows the order in which its parts act."""

from typing import Any

from typing_extensions import override
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.events.publisher import KVEventPublisher
from vllm_ascend_cache.adapters.keys.request_keys import RequestKeys
from vllm_ascend_cache.adapters.multimodal.outputs import EncoderOutputs
from vllm_ascend_cache.adapters.scheduler.cache_options import CacheOptions
from vllm_ascend_cache.adapters.scheduler.checkpoints import Checkpoints
from vllm_ascend_cache.adapters.scheduler.chunks import Chunks
from vllm_ascend_cache.adapters.scheduler.gate import AdmissionGate
from vllm_ascend_cache.adapters.scheduler.invalidation import Invalidator
from vllm_ascend_cache.adapters.scheduler.misses import MissMeter
from vllm_ascend_cache.adapters.scheduler.planner import Planner
from vllm_ascend_cache.adapters.scheduler.restores import NoRestores, Restores
from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.adapters.scheduler.stats import BlockMetrics
from vllm_ascend_cache.adapters.scheduler.tracing import RequestTrace
from vllm_ascend_cache.adapters.scheduler.watched_pool import PoolListeners
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.upstream import compat, our_config
from vllm_ascend_cache.upstream.mixins import SchedulerMixin
from vllm_ascend_cache.upstream_fixes import table

_UNBLOCKED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class AscendCacheScheduler(SchedulerMixin):
    """`selection.py` puts it over the scheduler that vllm-ascend chooses, with the upstream fixes in between.

    A method takes `*args` and `**kwargs` where its parameters differ between release lines.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        table.install(table.Place.BUILT_SCHEDULER, self)
        config, manager, options = self.vllm_config, self.kv_cache_manager, settings.current()
        listeners = PoolListeners()
        self.retention_queue = RetentionQueue.take_over(manager, listeners, options)
        self.events = KVEventPublisher.take_over(self, listeners, options)
        self.invalidator = Invalidator(manager, self.retention_queue)
        self.cache_options = CacheOptions(manager, options)
        self.restores = NoRestores()
        if our_config.has_our_connector(config):
            self.restores = Restores(self, self.invalidator, listeners, self.retention_queue, self.events)
        self.misses = MissMeter(self, self.retention_queue, self.restores, self.cache_options)
        listeners.reset.append(self.misses.seen_text.clear)
        listeners.attach(manager.block_pool)
        self.admission_gate = AdmissionGate(self, options.decode_reserve, self.misses.before_admission)
        self.encoder_outputs = EncoderOutputs(self)
        self.keys = RequestKeys(config, self._keep_off_tiers, self._stop_caching)
        self.checkpoints = Checkpoints(self, self.retention_queue, self.restores, self.cache_options)
        self.chunks = Chunks(self, self._aligned_chunk)
        self.planner = Planner.take_over(
            self,
            self.chunks,
            self.admission_gate,
            self.restores,
            self.cache_options,
            self.keys.lora.is_hashing,
            options,
        )
        self.metrics = BlockMetrics(self, self.admission_gate, self.retention_queue)
        self.trace = RequestTrace(self, options)
        self._is_scheduling = False

    @override
    def add_request(self, request: Request) -> None:
        self._follow_weights()
        self.keys.name_media(request)
        # Otherwise it is more input for a streamed request.
        if request.request_id not in self.requests:
            options = self.cache_options.add(request)
            erased_at = self.encoder_outputs.add(request, options.stores)
            standing = self.restores.add(request, options)
            self.misses.add(request, standing.may_hit)
            self.keys.add(request, max(erased_at, standing.erased_at))
            if not standing.may_hit:
                compat.stop_reading_prefix_cache(request)
            if standing.is_erased:
                self._stop_caching(request)
            if not options.stores:
                self.invalidator.never_cache(request)
        else:
            self.encoder_outputs.add_input(request)
        self.planner.add(request)
        super().add_request(request)

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._follow_weights()
        for erased in self.restores.before_step():
            self._stop_caching(erased)
        self.keys.lora.refresh()
        self.encoder_outputs.before_step()
        self.admission_gate.before_step()
        self.planner.before_step()
        self._is_scheduling = True
        step = super().schedule(*args, **kwargs)
        self._is_scheduling = False
        self.admission_gate.after_step()
        self.encoder_outputs.after_step(step)
        self.planner.after_step(step)
        self.restores.after_step(self.admission_gate.refused)
        if self.metrics.saved_time:
            self.metrics.saved_time.step_starts(step)
        return step

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.metrics.saved_time:
            self.metrics.saved_time.step_ends(scheduler_output)
        self.planner.step_ends(scheduler_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self.misses.after_output()
        return outputs

    @override
    def has_requests(self) -> bool:
        return super().has_requests() or self.restores.has_work or self.encoder_outputs.has_work

    @override
    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        self.metrics.publish()
        return super().make_stats(*args, **kwargs)

    @override
    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        self._follow_weights()
        if reset_running_requests:
            self.restores.abandon_all()
        try:
            return super().reset_prefix_cache(reset_running_requests, reset_connector)
        finally:
            self.restores.follow_invalidation()
            # An idle engine takes no step that would publish these.
            self.metrics.publish()
            if self.events:
                self.events.publish()

    @override
    def shutdown(self) -> None:
        self.keys.lora.close()
        self.encoder_outputs.close()
        self.trace.close()
        super().shutdown()
        if self.events:
            self.events.close()

    @override
    def _mamba_block_aligned_split(self, request: Request, num_new_tokens: int, *num_hit_tokens: int) -> int:  # type: ignore[override]
        # Every decoding request makes this call in every step, and no line cuts such a chunk.
        is_decoding = request.num_computed_tokens >= max(request.num_prompt_tokens, request.num_tokens - 1)
        if is_decoding and not request.num_preemptions:
            return num_new_tokens
        return self.chunks.length(request, num_new_tokens, *num_hit_tokens)

    def _aligned_chunk(self, request: Request, num_new_tokens: int, *num_hit_tokens: int) -> int:
        num_new_tokens = super()._mamba_block_aligned_split(request, num_new_tokens, *num_hit_tokens)
        return self.checkpoints.cut(request, request.num_computed_tokens + sum(num_hit_tokens), num_new_tokens)

    @override
    def _update_from_kv_xfer_finished(self, kv_connector_output: KVConnectorOutput) -> None:
        self.restores.drop_abandoned_loads(kv_connector_output)
        super()._update_from_kv_xfer_finished(kv_connector_output)

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self.invalidator.blocks_freed(request)
        self.restores.preempted(request)
        self.planner.preempted(request)

    @override
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        options = self.cache_options.of(request)
        self.keys.lora.remove(request)
        if self.retention_queue and options.has_priority:
            self.retention_queue.prioritize(request, options.priority, options.ttl)
        self.trace.write(request)
        freed = super()._free_request(request, *args, **kwargs)
        self.planner.remove(request)
        self.misses.remove(request)
        self.cache_options.remove(request)
        self.encoder_outputs.remove(request)
        self.checkpoints.remove(request)
        self.invalidator.blocks_freed(request)
        self.restores.follow_invalidation()
        return freed

    @override
    def _connector_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        report = self.cache_options.report(request, self.restores.state_of(request))
        holds_blocks, params = super()._connector_finished(request)
        return holds_blocks, (params or {}) | report if report else params

    # Parking: the scheduler passes over a waiting request at no cost, as it does while a grammar compiles.

    if compat.is_before("0.35"):
        # These lines ask only about a request whose status is a blocked one. That answer also chooses its queue.

        @override
        def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:  # type: ignore[override]
            return self._is_scheduling or super()._is_blocked_waiting_status(status)

        @override
        def _try_promote_blocked_waiting_request(self, request: Request) -> bool:  # type: ignore[misc]
            is_unblocked = request.status in _UNBLOCKED or super()._try_promote_blocked_waiting_request(request)  # type: ignore[misc]
            return is_unblocked and not self._is_parked(request)

    else:

        @override
        def _handle_blocked_waiting_request(self, request: Request) -> bool:
            return super()._handle_blocked_waiting_request(request) and not self._is_parked(request)

    def _is_parked(self, request: Request) -> bool:
        return self.planner.is_parked(request, self.keys.lora.is_hashing(request) or self.restores.is_parked(request))

    def _follow_weights(self) -> None:
        if not self.keys.has_new_weights:
            return
        logger.info("The weights have changed, so the prefix cache is emptied.")
        unstarted = [request for request in self.requests.values() if not request.num_computed_tokens]
        for request in unstarted:
            self.encoder_cache_manager.free(request)
        self.keys.follow_new_weights(unstarted)
        self.invalidator.invalidate(self.requests.values())
        self.restores.weights_changed()

    def _stop_caching(self, request: Request) -> None:
        """It is served to its end, but neither hits nor leaves anything behind."""
        compat.stop_reading_prefix_cache(request)
        self.invalidator.never_cache(request)
        self._keep_off_tiers(request)

    def _keep_off_tiers(self, request: Request) -> None:
        if state := self.restores.state_of(request):
            state.disable()
