"""What this line's scheduler gets wrong and a later one's gets right."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, StreamingUpdate

from vllm_ascend_cache.adapters.scheduler.pool import holds_state
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.patches import overridden

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Scheduler
else:
    _Scheduler = object


def count_states_exactly(group: MambaManager) -> None:
    """vllm-ascend asks for one more block, for a state to load into, even of a request that has its state already.

    A request that nearly fills the pool then preempts itself for ever, or never goes on after a load.
    """

    def get_num_blocks_to_allocate(
        request_id: str, num_tokens: int, hits: object, num_computed_tokens: int, *args: Any, **kwargs: Any
    ) -> int:
        has_state = bool(group.req_to_blocks.get(request_id))
        return count(request_id, num_tokens, hits, 0 if has_state else num_computed_tokens, *args, **kwargs)

    count = patches.replace(group, "get_num_blocks_to_allocate", get_num_blocks_to_allocate)


class FixesBefore035(_Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for group in self.kv_cache_manager.coordinator.single_type_managers:
            if holds_state(group) and group.mamba_cache_mode == "align":
                count_states_exactly(group)

    @override
    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> None:
        """More input takes the place of the last sampled token, which may have been hashed already."""
        del session.block_hashes[session.num_computed_tokens // self.kv_cache_manager.block_pool.hash_block_size :]
        super()._update_request_as_session(session, update)


class FixesBefore030(_Scheduler):
    _may_end_early: Sequence[Request] = ()
    # Those that a reset preempted in mid-step, and the first step that was scheduled after it.
    _interrupted: frozenset[str] = frozenset()
    _first_fresh_step: SchedulerOutput | None = None

    @override
    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if request.use_structured_output and request.sampling_params.min_tokens:
            self._may_end_early = [*self._may_end_early, request]

    @override
    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """Stock discards a step for each token in flight. With drafts that loses real tokens, and spoils the KV."""
        running = list(self.running)
        try:
            return super().reset_prefix_cache(*args, **kwargs)
        finally:
            for request in running:
                if request.async_tokens_to_discard:
                    request.async_tokens_to_discard, self._first_fresh_step = 0, None
                    self._interrupted |= {request.request_id}

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        if self._interrupted and self._first_fresh_step is None:
            self._first_fresh_step = step
        return step

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step, output = scheduler_output, model_runner_output
        if step is self._first_fresh_step:
            self._interrupted, self._first_fresh_step = frozenset(), None
        for request_id in self._interrupted:
            if request_id in output.req_id_to_index and output.sampled_token_ids:
                output.sampled_token_ids[output.req_id_to_index[request_id]] = []
        if not self._may_end_early:
            return super().update_from_output(step, output)
        # A grammar that can only end outranks `min_tokens`. Stock would go on, and fail the request.
        self._may_end_early = [one for one in self._may_end_early if self.requests.get(one.request_id) is one]
        with ExitStack() as stack:
            for request in self._may_end_early:
                stack.enter_context(overridden(request.sampling_params, "min_tokens", 0))
            return super().update_from_output(step, output)

    @override
    def _mamba_block_aligned_split(self, request: Request, num_new_tokens: int, *num_hit_tokens: int) -> int:
        """A chunk that starts inside a block stops at its end, or the block is cached with an earlier state."""
        num_new_tokens = super()._mamba_block_aligned_split(request, num_new_tokens, *num_hit_tokens)
        start = request.num_computed_tokens + sum(num_hit_tokens)
        if start >= max(request.num_prompt_tokens, request.num_tokens - 1):
            return num_new_tokens
        return min(num_new_tokens, -start % self.cache_config.block_size or num_new_tokens)
