"""The mixin that attaches admission, retention, invalidation, metrics and trace recording to a scheduler."""

import logging
import time
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.request import Request

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import metrics, scheduler
from vllm_ascend_cache.adapters.keys.hash_seed import share_hash_seed
from vllm_ascend_cache.adapters.scheduler.gate import AdmissionGate
from vllm_ascend_cache.adapters.scheduler.invalidation import Invalidator
from vllm_ascend_cache.adapters.scheduler.pool import RetentionQueue, forget_uncomputed_blocks
from vllm_ascend_cache.adapters.scheduler.saved_time import SavedTimeMeter
from vllm_ascend_cache.eviction import RetentionPolicy, RetentionStats
from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.metrics.series import BLOCK_SERIES, SAVED_SERIES, BlockStats
from vllm_ascend_cache.trace.recorder import TraceRecorder
from vllm_ascend_cache.upstream import compat, our_config

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Scheduler
    from vllm.v1.engine import EngineCoreOutputs
else:
    _Scheduler = object

logger = logging.getLogger("vllm.ascend_cache")

# Summing the reserve visits every running request, which is too much to do in each step for a gauge.
_STEPS_PER_RESERVE_GAUGE = 16


class BlockManagerMixin(_Scheduler):
    """Goes before any subclass of vLLM's `Scheduler`. Our other mixins go before it."""

    _publisher: Publisher | None = None
    _saved_time: SavedTimeMeter | None = None
    _trace: TraceRecorder | None = None
    retention_queue: RetentionQueue | None = None
    # Whether `is_parked` can be true.
    parks_requests = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cache_settings = options = settings.current()
        manager = self.kv_cache_manager
        # vLLM keeps one block as a placeholder.
        self._num_usable_blocks = manager.block_pool.num_gpu_blocks - 1
        self._num_slots = compat.num_request_slots(self)

        self.admission_gate = AdmissionGate(
            self, 0 if scheduler.is_prefill_instance(self.vllm_config) else options.decode_reserve
        )
        if manager.enable_caching and self._num_usable_blocks:
            policy: RetentionPolicy[bytes] = RetentionPolicy(
                options.retention_policy, self._num_usable_blocks, priority_share=options.priority_share
            )
            self.retention_queue = RetentionQueue(manager, policy)
            self._trace = self._open_trace()
        self.invalidator = Invalidator(manager, self.retention_queue)
        self.weight_versions = our_config.weight_versions(self.vllm_config)
        self._num_weight_changes = self.weight_versions.num_weight_changes

        self._num_reserved_blocks = 0
        self._num_busy_steps = 0
        self._logged_at = time.monotonic()
        self._log_interval = envs.VLLM_LOG_STATS_INTERVAL
        if compat.collects_stats(self):
            self._publisher = metrics.publisher(self.vllm_config, BLOCK_SERIES)
            self._saved_time = SavedTimeMeter(self, metrics.publisher(self.vllm_config, SAVED_SERIES))
        self._publish()

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self.check_weights()
        self.admission_gate.new_step_starts()
        output = super().schedule(*args, **kwargs)
        num_running, num_waiting = self.get_request_counts()
        if num_waiting and num_running >= self._num_slots:
            self.admission_gate.note_no_slot()
        if self._saved_time:
            self._saved_time.step_starts(output)
        return output

    @override
    def update_from_output(self, step: SchedulerOutput, *args: Any, **kwargs: Any) -> "dict[int, EngineCoreOutputs]":
        if self._saved_time:
            self._saved_time.step_ends(step)
        return super().update_from_output(step, *args, **kwargs)

    @override
    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        self._publish()
        return super().make_stats(*args, **kwargs)

    @override
    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        done = super().reset_prefix_cache(*args, **kwargs)
        # An idle engine takes no step that would show it.
        self._publish()
        return done

    @override
    def shutdown(self) -> None:
        if self._trace:
            self._trace.close()
        super().shutdown()

    def is_parked(self, request: Request) -> bool:
        """Whether the scheduler is to pass over this waiting request for now."""
        return False

    def bar_from_tiers(self, request: Request) -> None:
        """Its hashes do not name its KV for other engines, or not at all."""

    def num_blocks_in_tiers(self, request: Request) -> int:
        """How far the tiers were found to have its attention blocks, with a state or without."""
        return 0

    def checkpoints_placed(self, request: Request, block_hashes: set[bytes]) -> None:
        """Its states at the ends of these blocks are the ones to keep."""

    def check_weights(self) -> None:
        if self.weight_versions.num_weight_changes != self._num_weight_changes:
            self._num_weight_changes = self.weight_versions.num_weight_changes
            self.weights_changed()

    def weights_changed(self) -> None:
        logger.info("The weights have changed, so the prefix cache is emptied.")
        self.invalidator.invalidate(self.requests.values())

    def block_stats(self) -> BlockStats:
        queue, deferred = self.retention_queue, self.admission_gate.num_deferred
        num_idle = self.kv_cache_manager.block_pool.get_num_free_blocks()
        num_blank = queue.num_blank_blocks if queue else num_idle
        retention = queue.policy.stats() if queue else RetentionStats(0, 0, 0)
        return BlockStats(
            slots=self._num_slots,
            free=num_blank,
            cached=num_idle - num_blank,
            running=self._num_usable_blocks - num_idle,
            reserved=min(self._num_reserved_blocks, num_idle),
            held_by_priority=retention.num_held_by_priority,
            deferred_for_slots=deferred["slots"],
            deferred_for_blocks=deferred["blocks"],
            deferred_for_reserve=deferred["reserve"],
            evicted=retention.num_evictions + (queue.num_spares_evicted if queue else 0),
            asked_again=retention.num_evicted_asked_again,
        )

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        forget_uncomputed_blocks(self.kv_cache_manager, request)
        super()._preempt_request(request, *args, **kwargs)
        self.invalidator.blocks_freed(request)

    @override
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> object:
        self._grant_priority(request)
        self.invalidator.blocks_freed(request)
        if self._trace and (request.num_computed_tokens or request.num_output_tokens):
            arrival = time.monotonic() - (time.time() - request.arrival_time)
            self._trace.write(request.block_hashes, request.num_prompt_tokens, request.num_output_tokens, arrival)
        return super()._free_request(request, *args, **kwargs)

    def _grant_priority(self, request: Request) -> None:
        params = request.sampling_params
        if not (self.retention_queue and params and params.extra_args):
            return
        priority, ttl = scheduler.options_of(request, self.cache_settings)[:2]
        if priority and ttl:
            self.retention_queue.prioritize(request, priority, ttl)

    def _open_trace(self) -> TraceRecorder | None:
        options = self.cache_settings
        if options.trace_file is None:
            return None
        engine = self.parallel_config.data_parallel_index
        path = f"{options.trace_file}.{engine}" if engine else options.trace_file
        secret = options.trace_secret.get_secret_value() if options.trace_secret else None
        if secret:
            share_hash_seed(self.cache_config.prefix_caching_hash_algo, secret)
        try:
            return TraceRecorder(path, self.kv_cache_manager.block_pool.hash_block_size, options.trace_size, secret)
        except ValueError as error:
            raise settings.SettingError(f"{settings.variable('trace_file')}: {error}") from None

    def _publish(self) -> None:
        if self._publisher is None:
            return
        self._num_busy_steps = self._num_busy_steps + 1 if self.running else 0
        if not self.running or self._num_busy_steps % _STEPS_PER_RESERVE_GAUGE == 1:
            self._num_reserved_blocks = self.admission_gate.num_reserved_blocks()
        stats = self.block_stats()
        self._publisher.publish(stats)
        if (now := time.monotonic()) - self._logged_at >= self._log_interval:
            self._logged_at = now
            engine = self.parallel_config.data_parallel_index
            logger.info("Engine %03d: %s", engine, stats.summary(len(self.running)))
