"""The draw for rows with a small top-k. It runs the same two races as `whole_rows`, but weighs only the best tokens.

Every kept token outside the candidates ties with the k-th. So a group's mass is its number of kept tokens times the
k-th's weight, plus what its candidates weigh beyond that. The second race then covers the whole winning group.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling import cutoff
from vllm_ascend_cache.sampling.race import Drawn, VocabPartition, winner
from vllm_ascend_cache.sampling.rows import Row
from vllm_ascend_cache.sampling.selection import WIDTHS, at_least, descending, divided, narrow, pick
from vllm_ascend_cache.sampling.transfer import ramp, upload_floats

# Adding up each group's candidates takes `depth` numbers for each group. With more, whole rows are as cheap.
_MAX_DEPTH = 256


def depth_for(row: Row, partition: VocabPartition) -> int | None:
    """How many candidates the row takes. None if it is not to be drawn here."""
    if row.is_greedy or not (count := cutoff.top_k_of(row, partition.vocab)):
        return None
    return next((depth for depth in cutoff.depths_of(partition) if count <= depth <= _MAX_DEPTH), None)


def draw(logits: torch.Tensor, rows: Sequence[Row], noise: np.ndarray, keep_scores: bool, depth: int) -> Drawn:
    partition, device = VocabPartition.of(logits.shape[1]), logits.device
    temperatures = np.array([[row.options.temperature] for row in rows])
    between, within, divisors, top_k, top_p = upload_floats(
        device, *np.hsplit(noise, [partition.groups]), temperatures, *cutoff.limits_of(rows, partition.vocab)
    )
    kth = cutoff.kth_column([row.options.top_k for row in rows], device)

    # Without this copy, the last group's launches would cost what it saves. A card mishandles a write to a slice.
    padded = partition.pad(logits).contiguous()
    best, groups = _candidates(padded, depth, partition)
    # A group has at most 2,048 tokens, so float16 counts them exactly.
    counts = at_least(padded, kth(best).to(logits.dtype)).view(len(rows), partition.groups, -1).sum(2)

    scores = best / divisors
    if (least := cutoff.min_p_cutoffs(rows, lambda: scores[:, :1])) is not None:
        scores.masked_fill_(scores < least, -math.inf)
    shares = scores.softmax(1)
    if any(row.options.top_p < 1 for row in rows):
        more_ties = counts.sum(1, keepdim=True, dtype=torch.float32).sub_(top_k)
        cutoffs = cutoff.top_p_within_top_k(scores, shares, kth, more_ties, top_p)
        shares.masked_fill_(scores < cutoffs, 0)
    else:
        cutoffs = kth(scores)
    if least is not None:
        cutoffs = torch.maximum(cutoffs, least)

    def kept(values: torch.Tensor) -> torch.Tensor:
        values = values / divisors
        return values.masked_fill_(values < cutoffs, -math.inf)

    group = winner(_masses(shares, kth(shares), groups, counts), between)
    member = winner(kept(pick(padded, group, partition.width)).softmax(1), within)
    tokens = partition.token(group, member).clamp_(0, partition.vocab - 1)
    return Drawn(tokens, best[:, :1], kept(logits) if keep_scores else None)


def _candidates(padded: torch.Tensor, depth: int, partition: VocabPartition) -> tuple[torch.Tensor, torch.Tensor]:
    """The `depth` best logits, and the race group of each. One round of narrowing launches less than two."""
    width = min((one for one in WIDTHS if one <= partition.width), key=lambda one: padded.shape[1] // one + depth * one)
    members, chosen = narrow(padded, depth, width)
    values, order = descending(members)
    groups = divided(chosen.unsqueeze(2).expand(-1, -1, width), partition.width // width)
    return values[:, :depth], groups.flatten(1).gather(1, order[:, :depth].clamp(0, depth * width - 1))


def _masses(shares: torch.Tensor, tie_share: torch.Tensor, groups: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """[rows, groups]. A scatter would leave the AI Core in a small batch, so each group looks at every candidate."""
    numbers = ramp(counts.shape[1], 1, torch.int32, counts.device)
    is_member = torch.eq(numbers[:, None], groups[:, None], out=shares.new_empty((*counts.shape, shares.shape[1])))
    excess = (shares - tie_share).clamp_(min=0)
    return is_member.mul_(excess[:, None]).sum(2).addcmul_(counts, tie_share)
