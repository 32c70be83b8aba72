"""The block manager's metrics, and its line in the log."""

import time

from vllm import envs
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_ascend_cache.adapters import metrics
from vllm_ascend_cache.adapters.scheduler.gate import AdmissionGate
from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.adapters.scheduler.saved_time import SavedTimeMeter
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.eviction import RetentionStats
from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.metrics.series import BLOCK_SERIES, SAVED_SERIES, BlockStats
from vllm_ascend_cache.upstream import compat

# Summing the reserve visits every running request, which is too much to do in each step for a gauge.
_STEPS_PER_RESERVE_GAUGE = 16


class BlockMetrics:
    """Publishes nothing while vLLM's own statistics are off."""

    _publisher: Publisher | None = None
    saved_time: SavedTimeMeter | None = None

    def __init__(self, scheduler: Scheduler, gate: AdmissionGate, queue: RetentionQueue | None) -> None:
        self._scheduler, self._gate, self._queue = scheduler, gate, queue
        self._num_reserved_blocks = self._num_busy_steps = 0
        self._logged_at = time.monotonic()
        self._log_interval = envs.VLLM_LOG_STATS_INTERVAL
        if compat.collects_stats(scheduler):
            self._publisher = metrics.publisher(scheduler.vllm_config, BLOCK_SERIES)
            self.saved_time = SavedTimeMeter(scheduler, metrics.publisher(scheduler.vllm_config, SAVED_SERIES))
        self.publish()

    def publish(self) -> None:
        if self._publisher is None:
            return
        running = self._scheduler.running
        self._num_busy_steps = self._num_busy_steps + 1 if running else 0
        if not running or self._num_busy_steps % _STEPS_PER_RESERVE_GAUGE == 1:
            self._num_reserved_blocks = self._gate.num_reserved_blocks()
        stats = self.block_stats()
        self._publisher.publish(stats)
        if (now := time.monotonic()) - self._logged_at >= self._log_interval:
            self._logged_at = now
            engine = self._scheduler.parallel_config.data_parallel_index
            logger.info("Engine %03d: %s", engine, stats.summary(len(running)))

    def block_stats(self) -> BlockStats:
        pool, queue, deferred = self._scheduler.kv_cache_manager.block_pool, self._queue, self._gate.num_deferred
        num_idle = pool.get_num_free_blocks()
        num_blank = queue.num_blank_blocks if queue else num_idle
        retention = queue.policy.stats() if queue else RetentionStats(0, 0, 0)
        return BlockStats(
            slots=self._gate.num_slots,
            free=num_blank,
            cached=num_idle - num_blank,
            # vLLM keeps one block as a placeholder.
            running=pool.num_gpu_blocks - 1 - num_idle,
            reserved=min(self._num_reserved_blocks, num_idle),
            held_by_priority=retention.num_held_by_priority,
            deferred_for_slots=deferred["slots"],
            deferred_for_blocks=deferred["blocks"],
            deferred_for_reserve=deferred["reserve"],
            evicted=retention.num_evictions + (queue.num_spares_evicted if queue else 0),
            asked_again=retention.num_evicted_asked_again,
        )
