"""Top-k and top-p as one cut-off value for each row.

A token is kept if its score is at or above the cut-off. So ties are all kept, and the order in which a sort leaves
them does not matter. As in vLLM, top-p is taken of the mass that top-k leaves.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_ascend_cache.sampling.race import VocabPartition
from vllm_ascend_cache.sampling.rows import Row
from vllm_ascend_cache.sampling.selection import at_least, best_values
from vllm_ascend_cache.sampling.transfer import upload

# A row looks at the first of these numbers of candidates that is enough for it, or else at every token. Its own
# options and scores decide, so no neighbour can slow it or change its rounding. Qwen's recipes ask for top-k 20.
_DEPTHS = (20, 64, 256, 1024, 4096)

# The best of every so many tokens stands for them when the size of a nucleus is estimated.
_STRIDE = 32


class Limits(NamedTuple):
    """Each row's options on the device, as float32 columns."""

    last_rank: torch.Tensor  # top_k - 1
    top_k: torch.Tensor
    top_p: torch.Tensor


def _top_k(row: Row, vocab: int) -> int:
    """0 when it keeps everything."""
    return row.options.top_k if 0 < row.options.top_k < vocab else 0


def limits_of(rows: Sequence[Row], vocab: int) -> list[np.ndarray]:
    """The fields of `Limits`, still on the host."""
    top_k = np.array([[_top_k(row, vocab)] for row in rows])
    # No rounding can take a running sum to twice its total, so 2 keeps everything where 1 might not.
    top_p = np.array([[row.options.top_p if row.options.top_p < 1 else 2.0] for row in rows])
    return [top_k - 1, top_k, top_p]


def find_cutoffs(
    scores: torch.Tensor,
    weights: torch.Tensor,
    rows: Sequence[Row],
    limits: Limits,
    partition: VocabPartition,
    full_sort: bool,
) -> torch.Tensor | None:
    """[rows, 1], or None if no row is filtered. `scores` is padded, and `weights` is its softmax.

    Waits for the device once if any row has top-p without top-k, and otherwise never.
    """
    depths = [depth for depth in _DEPTHS if not full_sort and depth * _STRIDE <= scores.shape[1]]
    by_rank: dict[int, list[int]] = defaultdict(list)
    by_mass = []
    for index, row in enumerate(rows):
        if count := _top_k(row, partition.vocab):
            by_rank[next((depth for depth in depths if depth >= count), partition.vocab)].append(index)
        elif row.options.top_p < 1:
            by_mass.append(index)

    parts = []
    for depth, indices in by_rank.items():
        part, last_rank, top_k, top_p = _take(indices, scores, *limits)
        has_top_p = any(rows[index].options.top_p < 1 for index in indices)
        parts.append((indices, _top_k_cutoff(part, depth, last_rank, top_k, top_p if has_top_p else None)))
    if by_mass:
        part, top_p = _take(by_mass, weights, limits.top_p)
        targets, groups = _survey_nuclei(part, top_p, depths, partition)
        for depth, members in groups.items():
            indices = [by_mass[member] for member in members]
            (part,), (part_targets,) = _take(indices, scores), _take(members, targets)
            parts.append((indices, _top_p_cutoff(part, depth, part_targets)))
    return _in_row_order(parts, len(rows)) if parts else None


def _top_k_cutoff(
    scores: torch.Tensor, depth: int, last_rank: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor | None
) -> torch.Tensor:
    best = best_values(scores, depth)
    last_rank = last_rank.long()
    kth = best.gather(1, last_rank)
    if top_p is None:
        return kth
    shares = best.softmax(1)
    running = shares.cumsum(1)
    # Ties with the k-th value belong to the mass too, and there may be more of them than there are candidates.
    ties = at_least(scores, kth).sum(1, keepdim=True).sub_(top_k)
    mass = running.gather(1, last_rank).addcmul_(ties, shares.gather(1, last_rank))
    return _first_to_reach(mass.mul_(top_p), running, best, otherwise=kth)


def _survey_nuclei(
    weights: torch.Tensor, top_p: torch.Tensor, depths: list[int], partition: VocabPartition
) -> tuple[torch.Tensor, dict[int, list[int]]]:
    """The mass of each row's nucleus, in units of its best token; and the rows by the depth that is sure to hold it."""
    count = len(weights)
    wanted = weights.view(count, partition.groups, -1).sum(2).sum(1, keepdim=True).mul_(top_p)
    if not depths:
        return wanted / weights.amax(1, keepdim=True), {partition.vocab: list(range(count))}

    # Any n tokens hold no more than the best n. Frequent tokens have neighbouring ids, so the samples are interleaved.
    leaders = weights.view(count, _STRIDE, -1).amax(1).sort(descending=True).values
    held = leaders.cumsum(1).index_select(1, upload([depth - 1 for depth in depths], np.int64, weights.device))
    groups = defaultdict(list)
    # A row of NaN is short of nothing, and so takes the cheapest depth.
    for index, short in enumerate((held < wanted).tolist()):
        groups[[*depths, partition.vocab][sum(short)]].append(index)
    return wanted / leaders[:, :1], groups


def _top_p_cutoff(scores: torch.Tensor, depth: int, targets: torch.Tensor) -> torch.Tensor:
    best = best_values(scores, depth)
    shares = best.softmax(1)
    return _first_to_reach(targets * shares[:, :1], shares.cumsum(1), best, otherwise=best[:, -1:])


def _first_to_reach(
    target: torch.Tensor, running: torch.Tensor, best: torch.Tensor, otherwise: torch.Tensor
) -> torch.Tensor:
    """The score at which the running mass reaches `target`, but nothing below `otherwise`."""
    return torch.where(running < target, otherwise, best).amax(1, keepdim=True)


def _take(indices: list[int], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    """Those rows of each tensor. `indices` is ascending."""
    if len(indices) == len(tensors[0]):
        return tensors
    chosen = upload(indices, np.int64, tensors[0].device)
    return [tensor.index_select(0, chosen) for tensor in tensors]


def _in_row_order(parts: list[tuple[list[int], torch.Tensor]], count: int) -> torch.Tensor:
    """Gathers, because `index_copy_` is unreliable on the 310P. A row that is in no part keeps everything."""
    indices, first = parts[0]
    if len(indices) == count:
        return first
    placed = [index for indices, _ in parts for index in indices]
    sources = np.full(count, len(placed))
    sources[placed] = range(len(placed))
    cutoffs = torch.cat([*(cutoff for _, cutoff in parts), first.new_full((1, 1), -math.inf)])
    return cutoffs.index_select(0, upload(sources, np.int64, first.device))
