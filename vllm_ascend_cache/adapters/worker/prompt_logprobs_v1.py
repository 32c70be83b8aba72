"""Prompt logprobs a chunk at a time. Stock holds six bytes for each token of the vocabulary and of the step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.v1.outputs import LogprobsTensors

from vllm_ascend_cache.sampling.logprobs import LOGITS_ROWS, Logprobs, prompt_logprobs
from vllm_ascend_cache.upstream import compat
from vllm_ascend_cache.upstream.patches import overridden


@contextmanager
def in_chunks(model: Any, sampler: object, logprobs_mode: str) -> Iterator[None]:
    """For each request, stock makes the logits and then has the sampler gather. Here the second call does both."""
    compute_logits = model.compute_logits
    mode = "raw_logprobs" if compat.is_before("0.30") else logprobs_mode
    put_off: list[torch.Tensor] = []

    def put_off_logits(hidden_states: torch.Tensor) -> torch.Tensor:
        put_off.append(hidden_states)
        return torch.empty(0, 1)

    def gather(_: torch.Tensor, count: int, tokens: torch.Tensor) -> LogprobsTensors:
        chunks = zip(put_off.pop().split(LOGITS_ROWS), tokens.split(LOGITS_ROWS), strict=True)
        parts = [prompt_logprobs(compute_logits(states), some_tokens, count, mode) for states, some_tokens in chunks]
        return LogprobsTensors(*Logprobs(*map(torch.cat, zip(*parts, strict=True))))

    with overridden(model, "compute_logits", put_off_logits), overridden(sampler, "gather_logprobs", gather):
        yield
