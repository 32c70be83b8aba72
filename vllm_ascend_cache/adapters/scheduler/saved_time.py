"""Counts the prefill time that hits saved. Its cost for a step does not grow with the running requests."""

import time

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_ascend_cache.metrics.prefill_speed import PrefillSpeed
from vllm_ascend_cache.metrics.publishing import Publisher

_FEWEST_PREFILL_TOKENS = 64


class SavedTimeMeter:
    def __init__(self, scheduler: Scheduler, publisher: Publisher) -> None:
        self._scheduler, self._publisher = scheduler, publisher
        self._speed = PrefillSpeed()
        # Hits wait here while there is no speed to price them at, as after a restart with a full disk.
        self._num_device_tokens = self._num_tier_tokens = 0
        self._device_seconds = self._tier_seconds = 0.0
        publisher.publish((0.0, 0.0))

    def step_starts(self, step: SchedulerOutput) -> None:
        for new in step.scheduled_new_reqs:
            request = self._scheduler.requests[new.req_id]
            # Model runner V2 lists a resumed request as new.
            if request.prefill_stats and not request.num_preemptions:
                self._num_device_tokens += request.prefill_stats.num_local_cached_tokens
                self._num_tier_tokens += request.prefill_stats.num_external_cached_tokens
        if self._is_prefill(step):
            self._speed.step_starts(time.monotonic())

    def step_ends(self, step: SchedulerOutput) -> None:
        if self._is_prefill(step):
            self._speed.step_ends(time.monotonic(), step.total_num_scheduled_tokens)
        price = self._speed.seconds_per_token
        if price is not None and (self._num_device_tokens or self._num_tier_tokens):
            self._device_seconds += price * self._num_device_tokens
            self._tier_seconds += price * self._num_tier_tokens
            self._num_device_tokens = self._num_tier_tokens = 0
            self._publisher.publish((self._device_seconds, self._tier_seconds))

    def _is_prefill(self, step: SchedulerOutput) -> bool:
        most_decoded = len(step.num_scheduled_tokens) * (1 + self._scheduler.num_spec_tokens)
        return step.total_num_scheduled_tokens >= max(_FEWEST_PREFILL_TOKENS, 2 * most_decoded)
