"""The best few values of a row, from short sorts. `topk` has been measured at 467 ms on a 310P, a sort at 2 ms.

Split a row into groups: its k best values lie in the k groups with the best maxima. So sort the maxima, keep those
groups, and do the same again with smaller groups.
"""

from functools import lru_cache

import torch

_WIDTHS = [2**power for power in range(1, 11)]


@lru_cache(maxsize=256)
def _plan(length: int, count: int) -> tuple[int, ...]:
    """The widths of up to two rounds of groups that leave the fewest values to sort."""
    costs: dict[tuple[int, ...], float] = {(): length / 2}  # Narrowing has to pay for its extra launches.
    for first in _WIDTHS:
        if length % first == 0 and count * first < length:
            costs[first,] = length // first + count * first
            for second in _WIDTHS[: _WIDTHS.index(first)]:
                costs[first, second] = length // first + count * first // second + count * second
    return min(costs, key=costs.__getitem__)


def _narrow(values: torch.Tensor, count: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The members of the `count` best groups, and those groups' numbers."""
    grouped = values.view(len(values), -1, width)
    chosen = grouped.amax(2).sort(descending=True).indices[:, :count]
    return grouped.gather(1, chosen.unsqueeze(2).expand(-1, -1, width)).flatten(1), chosen


def best_values(values: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, count], best first. Quickest when the rows' length is a multiple of a large power of two."""
    for width in _plan(values.shape[1], count):
        values, _ = _narrow(values, count, width)
    return values.sort(descending=True).values[:, :count]


def best_indices(values: torch.Tensor, count: int) -> torch.Tensor:
    """Where `best_values` are. Among equal values, any may be chosen."""
    rounds = []
    for width in _plan(values.shape[1], count):
        values, chosen = _narrow(values, count, width)
        rounds.append((width, chosen))
    indices = values.sort(descending=True).indices[:, :count]
    for width, chosen in reversed(rounds):
        indices = chosen.gather(1, indices // width) * width + indices % width
    return indices


def at_least(values: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """`values >= bounds` as 1.0 and 0.0. Summing booleans would widen the whole tensor to int64."""
    return torch.ge(values, bounds, out=torch.empty_like(values))
