"""What the samplers of both release lines share."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

import torch

from vllm_ascend_cache import settings
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.rows import GREEDY_BELOW, Row
from vllm_ascend_cache.sampling.seeds import SeedSource, as_int64

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput


class Sampling(NamedTuple):
    """One request in one step."""

    params: "SamplingParams"
    generator: torch.Generator | None
    # The output position of its last row of logits. Each of its drafts adds a row before that one.
    last_position: int
    num_drafts: int


def core_for(config: "VllmConfig") -> SamplerCore:
    """Call in a worker, after its process groups exist."""
    from vllm.distributed import get_tensor_model_parallel_rank

    from vllm_ascend_cache.adapters.metrics import invalid_rows_reporter

    # Every rank samples the same rows.
    report = invalid_rows_reporter(config) if get_tensor_model_parallel_rank() == 0 else lambda count: None
    return SamplerCore(config.model_config.logprobs_mode, settings.current().full_sort, report)


def seeds_for(config: "VllmConfig") -> SeedSource:
    return SeedSource(config.model_config.seed or 0, config.parallel_config.data_parallel_index)


def seed_new_requests(step: "SchedulerOutput", seeds: SeedSource) -> None:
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


def rows_of(requests: Iterable[Sampling], output_of: Callable[[int], Sequence[int]]) -> list[Row]:
    """`output_of(i)` gives the i-th request's output so far and then its drafts. It may wait for the device."""
    rows = []
    for index, (params, generator, last_position, num_drafts) in enumerate(requests):
        output = output_of(index) if params.bad_words_token_ids else ()
        for unseen in range(num_drafts, -1, -1):
            rows.append(Row(params, generator, last_position - unseen, output[: len(output) - unseen]))
    return rows
