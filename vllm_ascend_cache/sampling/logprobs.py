"""Logprobs and ranks, laid out as vLLM expects them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_ascend_cache.sampling.race import VocabPartition
from vllm_ascend_cache.sampling.rows import Row
from vllm_ascend_cache.sampling.selection import LOWEST, at_least, best_indices, pick
from vllm_ascend_cache.sampling.transfer import upload

# For prompt logprobs, the model gives the logits of this many rows at a time, as vLLM 0.35 has it.
LOGITS_ROWS = 1024
# And this many of them are in float32 at a time.
SCORED_ROWS = 128


class Logprobs(NamedTuple):
    """Column 0 is the row's own token, and the others are its alternatives."""

    token_ids: torch.Tensor
    values: torch.Tensor
    # Of the row's own token: how many tokens score at least as much, so the best has rank 1.
    ranks: torch.Tensor


def wants_logprobs(rows: Sequence[Row]) -> bool:
    return any(row.options.logprobs is not None or row.options.logprob_token_ids for row in rows)


def as_values(logits: torch.Tensor, mode: str) -> torch.Tensor:
    """A new float32 tensor of what `logprobs_mode` reports: log-probabilities, or the logits as they are."""
    return logits.to(torch.float32, copy=True) if mode.endswith("logits") else logits.log_softmax(1, torch.float32)


def sample_logprobs(values: torch.Tensor, tokens: torch.Tensor, rows: Sequence[Row]) -> Logprobs:
    """A row's alternatives are its `logprob_token_ids`, or else its best tokens. vLLM drops any spare columns."""
    named = [list(row.options.logprob_token_ids or ()) for row in rows]
    counts = [row.options.logprobs or 0 for row, ids in zip(rows, named, strict=True) if not ids]
    width = max(values.shape[1] if -1 in counts else 0, *counts, *map(len, named))
    if not any(named):
        return _report(values, tokens, _best(values, width))
    others = upload([ids + [0] * (width - len(ids)) for ids in named], np.int32, values.device)
    if any(counts):
        has_named = upload([[bool(ids)] for ids in named], np.bool_, values.device)
        best = torch.nn.functional.pad(_best(values, width), (0, max(0, width - values.shape[1])))
        others = torch.where(has_named, others, best)
    return _report(values, tokens, others)


def prompt_logprobs(logits: torch.Tensor, tokens: torch.Tensor, count: int, mode: str) -> Logprobs:
    """Each row's given token and its `count` best, for any number of rows."""
    parts = []
    for some_logits, some_tokens in zip(logits.split(SCORED_ROWS), tokens.split(SCORED_ROWS), strict=True):
        values = as_values(some_logits, mode)
        # Placeholders for images may lie outside the vocabulary.
        parts.append(_report(values, some_tokens.clamp(0, values.shape[1] - 1), _best(values, count)))
    return Logprobs(*map(torch.cat, zip(*parts, strict=True)))


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    rows, vocab = values.shape
    if not count:
        return values.new_empty((rows, 0), dtype=torch.int32)
    # Padding must lose even to masked tokens, also on a device where -inf is the lowest finite number.
    padded = VocabPartition.of(vocab).pad(values.clamp(min=LOWEST / 2))
    return best_indices(padded, min(count, vocab)).clamp(max=vocab - 1)


def _report(values: torch.Tensor, tokens: torch.Tensor, others: torch.Tensor) -> Logprobs:
    ids = torch.cat((tokens.int().unsqueeze(1), others), 1)
    chosen = pick(values, ids)
    return Logprobs(ids, chosen, at_least(values, chosen[:, :1]).sum(1).int())
