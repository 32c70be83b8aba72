"""Counts the time before first tokens, by cause. Its cost for a step does not grow with the waiting requests."""

import time
from collections.abc import Collection

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.adapters import metrics
from vllm_ascend_cache.metrics.series import WAIT_CAUSES, WAIT_SERIES
from vllm_ascend_cache.upstream import compat


class WaitMeter:
    def __init__(self, scheduler: Scheduler) -> None:
        self.seconds = dict.fromkeys(WAIT_CAUSES, 0.0)
        self._publisher = None
        if compat.collects_stats(scheduler):
            self._publisher = metrics.publisher(scheduler.vllm_config, WAIT_SERIES)
        # The requests that have no token yet, and those of them that have been computed in part.
        self._unanswered: set[Request] = set()
        self._started: set[Request] = set()
        # How many wait for each cause, and since when.
        self._counts: dict[str, int] = {}
        self._since = 0.0
        self.step_ends(0.0)

    def add(self, request: Request, now: float) -> None:
        self._count_until(now)
        self._unanswered.add(request)
        self._counts["arrival"] = self._counts.get("arrival", 0) + 1
        # The front end stamps a request with the time of day.
        self.seconds["arrival"] += max(0.0, time.time() - request.arrival_time)

    def remove(self, request: Request) -> None:
        self._unanswered.discard(request)
        self._started.discard(request)
        if not self._unanswered:
            self._counts = {}

    def step_starts(
        self, now: float, served: Collection[Request], restoring: Collection[Request], lacks_room: bool
    ) -> None:
        self._count_until(now)
        if not self._unanswered:
            return
        for request in [one for one in self._started if one.num_output_tokens]:
            self.remove(request)
        self._started.update(self._unanswered.intersection(served))
        self._started = {request for request in self._started if request.status is RequestStatus.RUNNING}
        num_paused = sum(request.is_prefill_chunk and request not in served for request in self._started)
        num_restoring = len(self._unanswered.intersection(restoring))
        num_queued = len(self._unanswered) - len(self._started) - num_restoring
        self._counts = {
            "compute": len(self._started) - num_paused,
            "restore": num_restoring,
            "room": num_queued if lacks_room else 0,
            "turn": num_paused + (0 if lacks_room else num_queued),
        }

    def step_ends(self, now: float) -> None:
        """Call before vLLM reads the step's output."""
        self._count_until(now)
        if self._publisher:
            self._publisher.publish(tuple(self.seconds.values()))

    def _count_until(self, now: float) -> None:
        for cause, count in self._counts.items():
            self.seconds[cause] += count * (now - self._since)
        self._since = now
