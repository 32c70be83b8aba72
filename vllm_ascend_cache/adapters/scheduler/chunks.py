"""Gives each prefill's chunk its length: what vLLM asks for, within the step's plan and a hybrid model's rules."""

from collections.abc import Callable, Container

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.scheduling.step_plan import SHORTEST_CHUNK, StepPlan, shortened


def is_prefill(request: Request, start: int) -> bool:
    """After a preemption, that includes the answer so far."""
    return start < max(request.num_prompt_tokens, request.num_tokens - 1)


class Chunks:
    """vLLM asks about each request's chunk while `need_mamba_block_aligned_split` is set, whatever the model."""

    def __init__(self, scheduler: Scheduler, align: Callable[..., int]) -> None:
        """`align` ends a hybrid model's chunk where its state is needed. It takes the arguments of `length`."""
        self.plan: StepPlan[Request] | None = None
        # Those that this step has given nothing, though they may have been able to go on.
        self.declined: set[Request] = set()
        self._scheduler, self._config, self._align = scheduler, scheduler.scheduler_config, align
        self._is_hybrid = scheduler.need_mamba_block_aligned_split
        self._state_block_size = scheduler.cache_config.block_size if self._is_hybrid else None
        self._stuck: Container[Request] = ()

    def follow(self, plan: StepPlan[Request] | None, stuck: Container[Request], has_running_prefills: bool) -> None:
        self.plan, self._stuck = plan, stuck
        self.declined.clear()
        # The question takes time for each decoding request too, so it is asked no sooner than it has to be.
        self._scheduler.need_mamba_block_aligned_split = self._is_hybrid or (plan is not None and has_running_prefills)

    def admitting(self) -> None:
        """vLLM is done with the running requests."""
        self._scheduler.need_mamba_block_aligned_split = self._is_hybrid or self.plan is not None

    def num_wanted(self, request: Request, start: int) -> int:
        num_left = max(1, request.num_tokens - start)
        return min(num_left, self._config.long_prefill_token_threshold or num_left)

    def length(self, request: Request, num_asked: int, *num_hit_tokens: int) -> int:
        plan, start = self.plan, request.num_computed_tokens + sum(num_hit_tokens)
        num_tokens = self._align(request, num_asked, *num_hit_tokens) if self._is_hybrid else num_asked
        if plan is None or not num_asked or not is_prefill(request, start):
            return num_tokens

        most = plan.offer(request, start, num_tokens or num_asked)
        holds_blocks = request.num_computed_tokens > 0
        if holds_blocks and request in self._stuck:
            most = max(most, min(num_tokens or num_asked, SHORTEST_CHUNK))
        # If a restored request got nothing, vLLM would not come to the queue.
        is_restored = holds_blocks and request.status is not RequestStatus.RUNNING
        must_advance = request is plan.first or is_restored or (holds_blocks and request in self._stuck)
        if self._has_whole_media(request, start):
            # vLLM chooses ends that suit whole items, a drafter's look ahead and a hybrid model's states together.
            most = num_tokens if most or must_advance else 0
        elif not num_tokens and must_advance:
            # vLLM would wait for a step with room for a whole block, which need never come while others decode.
            num_tokens = self._align(request, request.num_tokens - start, *num_hit_tokens)
        if num_tokens > most:
            num_tokens = shortened(start, most, self._state_block_size, must_advance)
        if num_tokens:
            plan.take(request, start, num_tokens)
        elif request is not plan.first:
            self.declined.add(request)
        return num_tokens

    def _has_whole_media(self, request: Request, start: int) -> bool:
        places = (item.mm_position for item in request.mm_features if self._config.disable_chunked_mm_input)
        return any(place.offset + place.length > start for place in places)
