"""The draw that weighs every token. It serves any options, and costs several passes over the logits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling.cutoff import find_cutoffs, limits_of, min_p_cutoffs
from vllm_ascend_cache.sampling.race import Drawn, VocabPartition, race
from vllm_ascend_cache.sampling.rows import Row
from vllm_ascend_cache.sampling.transfer import upload, upload_floats

# Takes float32 logits, which it may change in place, and returns the logits to go on with.
Processor = Callable[[torch.Tensor], torch.Tensor]


def greedy(logits: torch.Tensor, keep_scores: bool) -> Drawn:
    tokens = logits.argmax(1).clamp_(0, logits.shape[1] - 1)
    return Drawn(tokens, logits.gather(1, tokens.unsqueeze(1)), logits.float() if keep_scores else None)


def draw(
    logits: torch.Tensor,
    rows: Sequence[Row],
    noise: np.ndarray,
    keep_scores: bool,
    full_sort: bool,
    after_temperature: Processor | None,
) -> Drawn:
    partition = VocabPartition.of(logits.shape[1])
    is_greedy = [row.is_greedy for row in rows]
    temperatures = np.array([[1.0 if row.is_greedy else row.options.temperature] for row in rows])
    between, within, divisors, *limits = upload_floats(
        logits.device, *np.hsplit(noise, [partition.groups]), temperatures, *limits_of(rows, partition.vocab)
    )

    peaks, scores = logits.amax(1, keepdim=True), partition.pad(logits)
    scores = scores.to(torch.float32, copy=scores is logits).div_(divisors)
    if (cutoffs := min_p_cutoffs(rows, lambda: peaks / divisors)) is not None:
        scores.masked_fill_(scores < cutoffs, -math.inf)
    if after_temperature:
        scores = partition.pad(after_temperature(scores[:, : partition.vocab].contiguous()))

    weights = scores.softmax(1)
    if (cutoffs := find_cutoffs(scores, weights, rows, limits, partition, full_sort)) is not None:
        dropped = scores < cutoffs
        weights.masked_fill_(dropped, 0)
        if keep_scores:
            scores.masked_fill_(dropped, -math.inf)

    tokens = race(weights, between, within, partition)
    if any(is_greedy):
        tokens = torch.where(upload(is_greedy, np.bool_, logits.device), logits.argmax(1), tokens)
    return Drawn(tokens.clamp_(0, partition.vocab - 1), peaks, scores[:, : partition.vocab] if keep_scores else None)
