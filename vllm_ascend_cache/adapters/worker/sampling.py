"""What the samplers of every release line share."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_ascend_cache import settings
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.rows import GREEDY_BELOW, Options, Row, has_penalty, reads_output
from vllm_ascend_cache.sampling.seeds import SeedSource, as_int64
from vllm_ascend_cache.sampling.thinking import Markers
from vllm_ascend_cache.upstream import compat


class Sampling(NamedTuple):
    """One request in one step."""

    params: Options
    generator: torch.Generator | None
    # The output position of its last row of logits. Each of its drafts adds a row before that one.
    last_position: int
    num_drafts: int
    request: Hashable = None
    prompt: Sequence[int] = ()
    # The grammar's mask for each of its rows.
    grammar: np.ndarray | None = None


def core_for(config: VllmConfig) -> SamplerCore:
    """Call in a worker, after its process groups exist."""
    from vllm.distributed import get_tensor_model_parallel_rank

    from vllm_ascend_cache.adapters.metrics import invalid_rows_reporter

    # Every rank samples the same rows.
    report = invalid_rows_reporter(config) if get_tensor_model_parallel_rank() == 0 else lambda count: None
    markers = None
    if (reasoning := config.reasoning_config) and reasoning.enabled:
        start, end = reasoning.reasoning_start_token_ids or [], reasoning.reasoning_end_token_ids or []
        natural_end = end if compat.is_before("0.30") else reasoning.natural_reasoning_end_token_ids or []
        markers = Markers(start, end, natural_end)
    return SamplerCore(config.model_config.logprobs_mode, settings.current().full_sort, report, markers)


def seeds_for(config: VllmConfig) -> SeedSource:
    return SeedSource(config.model_config.seed or 0, config.parallel_config.data_parallel_index)


def seed_new_requests(step: SchedulerOutput, seeds: SeedSource) -> None:
    """Give every request that draws a seed, so that the stock runner makes it a generator."""
    for request_id in step.finished_req_ids:
        seeds.forget(request_id)
    for request in step.scheduled_new_reqs:
        params = request.sampling_params
        if params is None or (params.seed is None and params.temperature < GREEDY_BELOW):
            continue
        # The scheduler may hold the same object, and the n answers to one prompt share theirs.
        request.sampling_params = copy(params)
        request.sampling_params.seed = seeds.seed_for(request.req_id) if params.seed is None else as_int64(params.seed)


def note_prompts(step: SchedulerOutput, prompts: dict[str, Sequence[int]]) -> None:
    """Keep the prompts that the core will read. An embedded position has no token, so no penalty applies to one."""
    for request_id in step.finished_req_ids:
        prompts.pop(request_id, None)
    for request in step.scheduled_new_reqs:
        params, tokens = request.sampling_params, request.prompt_token_ids
        if tokens and params and (params.repetition_penalty != 1 or params.thinking_token_budget is not None):
            is_token = request.prompt_is_token_ids
            prompts[request.req_id] = list(tokens) if is_token is None else np.where(is_token, tokens, -1).tolist()


def rows_of(
    requests: Iterable[Sampling], output_of: Callable[[int], Sequence[int]], drafts_of: Callable[[int], list[int]]
) -> list[Row]:
    """The functions take a request's index. `drafts_of` may wait for the device, and so is called only at need."""
    rows = []
    for index, (params, generator, last_position, num_drafts, request, prompt, grammar) in enumerate(requests):
        output = output_of(index) if reads_output(params) or has_penalty(params) else ()
        drafts = drafts_of(index) if num_drafts and reads_output(params) else []
        for at in range(num_drafts + 1):
            seen = [*output, *drafts[:at]] if at and drafts else output
            mask = None if grammar is None else grammar[at]
            rows.append(Row(params, generator, last_position - num_drafts + at, seen, prompt, request, mask))
    return rows
