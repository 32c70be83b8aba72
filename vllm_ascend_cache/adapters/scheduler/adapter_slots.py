"""Keeps the running requests within --max-loras, and gives each adapter its turn."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.scheduler.ranking import Ranking


class AdapterSlots:
    """Before 0.35, vLLM counts only the adapters in the step, and would forget that of a prefill that is overtaken."""

    def __init__(self, scheduler: Scheduler, ranking: Ranking) -> None:
        self._scheduler, self._ranking = scheduler, ranking
        self._num_slots = scheduler.lora_config.max_loras if scheduler.lora_config else 0
        # The adapters in use, and the number of running requests when they were counted.
        self._in_use: set[int] = set()
        self._num_running: int | None = None
        # The earliest priority and deadline of the requests that have found no slot.
        self._due: tuple[int, int] | None = None

    def count_again(self) -> None:
        self._num_running = self._due = None

    def keep_out(self, request: Request) -> bool:
        """Ask in the order of the queue."""
        if not (self._num_slots and request.lora_request):
            return False
        running = self._scheduler.running
        if self._num_running != len(running):
            self._num_running = len(running)
            self._in_use = {one.lora_request.lora_int_id for one in running if one.lora_request}
        if len(self._in_use) >= self._num_slots and request.lora_request.lora_int_id not in self._in_use:
            due = self._ranking.rank_of(request)[:2]
            self._due = min(self._due or due, due)
            return True
        # An endless stream of requests for the adapters in use would never free a slot.
        return self._due is not None and self._ranking.tickets[request][:2] > self._due
