"""Min-p, top-k and top-p as one cut-off value for each row.

A token is kept if its score is at or above the cut-off. So ties are all kept, and the order in which a sort leaves
them does not matter. As in vLLM, top-p is taken of the mass that top-k leaves.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling.race import VocabPartition
from vllm_ascend_cache.sampling.rows import SATURATED, Row
from vllm_ascend_cache.sampling.selection import at_least, best_values
from vllm_ascend_cache.sampling.subsets import in_row_order, take
from vllm_ascend_cache.sampling.transfer import constant, upload

# A row looks at the first of these numbers of candidates that is enough for it, or else at every token. Its own
# options and scores decide, so no neighbour can slow it or change its rounding. Qwen's recipes ask for top-k 20.
_DEPTHS = (20, 64, 256, 1024, 4096)

# The best of every so many tokens stands for them when the size of a nucleus is estimated.
_STRIDE = 32


def top_k_of(row: Row, vocab: int) -> int:
    """0 when it keeps everything."""
    return row.options.top_k if 0 < row.options.top_k < vocab else 0


def depths_of(partition: VocabPartition) -> list[int]:
    return [depth for depth in _DEPTHS if depth * _STRIDE <= partition.groups * partition.width]


def limits_of(rows: Sequence[Row], vocab: int) -> list[np.ndarray]:
    """Columns of each row's top-k and top-p."""
    # No rounding can take a running sum to twice its total, so 2 keeps everything where 1 might not.
    top_p = [[row.options.top_p if row.options.top_p < 1 else 2.0] for row in rows]
    return [np.array([[top_k_of(row, vocab)] for row in rows]), np.array(top_p)]


def min_p_cutoffs(rows: Sequence[Row], best_scores: Callable[[], torch.Tensor]) -> torch.Tensor | None:
    """[rows, 1], or None if no row has one."""
    gaps = [[_widest_gap(row)] for row in rows]
    if min(gaps) == [math.inf]:
        return None
    peaks = best_scores()
    return peaks - upload(gaps, np.float32, peaks.device)


def _widest_gap(row: Row) -> float:
    """How far a kept score may lie below the row's best."""
    gap = -math.log(row.options.min_p) if row.options.min_p else math.inf
    # A huge temperature would bring a saturated mask back within reach of the draw.
    return min(gap, SATURATED / 2 / row.options.temperature) if row.options.temperature > 100 else gap


def kth_column(counts: list[int], device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that takes from each row the column that its count ends with."""
    if len(set(counts)) == 1:
        return lambda values: values[:, counts[0] - 1 : counts[0]]
    last = upload(np.array(counts)[:, None] - 1, np.int32, device)
    return lambda values: values.gather(1, last)


def top_p_within_top_k(
    best: torch.Tensor,
    shares: torch.Tensor,
    kth: Callable[[torch.Tensor], torch.Tensor],
    more_ties: torch.Tensor,
    top_p: torch.Tensor,
) -> torch.Tensor:
    """`shares` is the softmax of the `best` scores. Ties with the k-th belong to the mass, however many there are."""
    running = shares.cumsum(1)
    target = torch.addcmul(kth(running), more_ties, kth(shares)).mul_(top_p)
    return _first_to_reach(target, running, best, otherwise=kth(best))


def find_cutoffs(
    scores: torch.Tensor,
    weights: torch.Tensor,
    rows: Sequence[Row],
    limits: Sequence[torch.Tensor],
    partition: VocabPartition,
    full_sort: bool,
) -> torch.Tensor | None:
    """Of top-k and top-p: [rows, 1], or None if no row has them. `scores` is padded, and `weights` is its softmax.

    Waits for the device once if any row has top-p without top-k, and otherwise never.
    """
    depths = [] if full_sort else depths_of(partition)
    by_rank: dict[int, list[int]] = defaultdict(list)
    by_mass: list[int] = []
    unfiltered: list[int] = []
    for index, row in enumerate(rows):
        if count := top_k_of(row, partition.vocab):
            by_rank[next((depth for depth in depths if depth >= count), partition.vocab)].append(index)
        else:
            (by_mass if row.options.top_p < 1 else unfiltered).append(index)

    parts = []
    for depth, indices in by_rank.items():
        parts.append(
            (indices, _top_k_cutoff([rows[index] for index in indices], depth, *take(indices, scores, *limits)))
        )
    if by_mass:
        part, top_p = take(by_mass, weights, limits[1])
        targets, groups = _survey_nuclei(part, top_p, depths, partition)
        for depth, members in groups.items():
            indices = [by_mass[member] for member in members]
            (part,), (part_targets,) = take(indices, scores), take(members, targets)
            parts.append((indices, _top_p_cutoff(part, depth, part_targets)))
    if parts and unfiltered:
        parts.append((unfiltered, scores.new_full((len(unfiltered), 1), -math.inf)))
    return in_row_order(parts) if parts else None


def _top_k_cutoff(
    rows: Sequence[Row], depth: int, scores: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor
) -> torch.Tensor:
    best, kth = best_values(scores, depth), kth_column([row.options.top_k for row in rows], scores.device)
    if all(row.options.top_p >= 1 for row in rows):
        return kth(best)
    more_ties = at_least(scores, kth(best)).sum(1, keepdim=True).sub_(top_k)
    return top_p_within_top_k(best, best.softmax(1), kth, more_ties, top_p)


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
    held = leaders.cumsum(1).index_select(1, constant(tuple(depth - 1 for depth in depths), np.int32, weights.device))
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
