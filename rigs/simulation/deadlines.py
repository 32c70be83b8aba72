"""Checks the bound on a request's end that docs/planner.md states."""

from vllm.v1.request import RequestStatus

from vllm_ascend_cache.scheduling.order import TOKENS_PER_STEP, TOKENS_TO_WAIT_PER_TOKEN


class LateRequest(AssertionError):
    pass


class DeadlineWatch:
    """For one scheduler. It counts the engine's work itself."""

    def __init__(self):
        self._work_done = 0
        self._deadlines = {}
        # For each request that is past its deadline, the steps within which it must end.
        self._steps_left = {}
        self._num_preemptions = {}

    def before_step(self, scheduler):
        live = [request for request in scheduler.requests.values() if not request.is_finished()]
        new = [request for request in live if request not in self._deadlines]
        for request in new:
            self._deadlines[request] = self._work_done + TOKENS_TO_WAIT_PER_TOKEN * request.num_prompt_tokens
        # A higher priority, and what a preemption has undone, come on top.
        undone = [request for request in live if request.num_preemptions != self._num_preemptions.get(request, 0)]
        self._num_preemptions = {request: request.num_preemptions for request in live}
        self._steps_left = {request: left for request, left in self._steps_left.items() if not request.is_finished()}
        for request in self._steps_left:
            self._steps_left[request] += _num_steps_for(
                [*undone, *(one for one in new if one.priority < request.priority)]
            )
        for request in live:
            if request not in self._steps_left and self._work_done >= self._deadlines[request]:
                self._steps_left[request] = _num_steps_for(live)

    def after_step(self, scheduler, batch):
        if not batch or not batch.total_num_scheduled_tokens:
            return
        self._work_done += batch.total_num_scheduled_tokens + TOKENS_PER_STEP
        for request in self._steps_left:
            is_loading = request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
            if not (request.is_finished() or is_loading or scheduler.restores.is_parked(request)):
                self._steps_left[request] -= 1
                if self._steps_left[request] < 0:
                    raise LateRequest(f"request {request.request_id} has not ended within its bound")


def _num_steps_for(requests):
    """One after another, at one token in each step."""
    return sum(request.num_prompt_tokens + request.max_tokens for request in requests)
