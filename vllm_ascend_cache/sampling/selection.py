"""The best few values of a row, from short sorts. `topk` has been measured at 467 ms on a 310P, a sort at 2 ms.

Split a row into groups: its k best values lie in the k groups with the best maxima. So sort the maxima, keep those
groups, and do the same again with smaller groups.
"""

from functools import lru_cache

import numpy as np
import torch

from vllm_ascend_cache.sampling.transfer import constant, ramp

# The 310P's descending sort pads a row with -3.4e38, and leaves the pads' indices unset. No value may rank below them.
LOWEST = -1e38

WIDTHS = [2**power for power in range(1, 11)]


@lru_cache(maxsize=256)
def _plan(length: int, count: int) -> tuple[int, ...]:
    """The widths of up to two rounds of groups that leave the fewest values to sort."""
    costs: dict[tuple[int, ...], float] = {(): length / 2}  # Narrowing has to pay for its extra launches.
    for first in WIDTHS:
        if length % first == 0 and count * first < length:
            costs[first,] = length // first + count * first
            for second in WIDTHS[: WIDTHS.index(first)]:
                costs[first, second] = length // first + count * first // second + count * second
    return min(costs, key=costs.__getitem__)


def descending(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row sorted as float32, with `LOWEST` for what is masked. Clamp the indices before use."""
    return torch.maximum(values, constant((LOWEST,), np.float32, values.device)).sort(descending=True)


def _checked(order: torch.Tensor, count: int) -> torch.Tensor:
    """The first of a sort's indices, as int32. One that is out of range would crash the device."""
    return order[:, :count].int().clamp_(0, order.shape[1] - 1)


def divided(indices: torch.Tensor, divisor: int) -> torch.Tensor:
    """Rounded down. A Python int would make the division an int64 one, on the AICPU."""
    return indices // constant((divisor,), np.int32, indices.device)


def pick(values: torch.Tensor, indices: torch.Tensor, width: int = 1) -> torch.Tensor:
    """Those groups of `width` from each row. `gather` would transpose the input, or leave the AI Core."""
    rows, length = values.shape
    flat = indices + ramp(rows, length // width, indices.dtype, values.device).unsqueeze(1)
    return values.reshape(-1, width).index_select(0, flat.flatten()).view(rows, -1)


def narrow(values: torch.Tensor, count: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The members of the `count` best groups, and those groups' numbers."""
    chosen = _checked(descending(values.view(len(values), -1, width).amax(2))[1], count)
    return pick(values, chosen, width), chosen


def best_values(values: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, count], best first. Quickest when the rows' length is a multiple of a large power of two."""
    for width in _plan(values.shape[1], count):
        values, _ = narrow(values, count, width)
    return descending(values)[0][:, :count]


def best_indices(values: torch.Tensor, count: int) -> torch.Tensor:
    """Where `best_values` are, as int32. Among equal values, any may be chosen."""
    rounds = []
    for width in _plan(values.shape[1], count):
        values, chosen = narrow(values, count, width)
        rounds.append((width, chosen))
    indices = _checked(descending(values)[1], count)
    for width, chosen in reversed(rounds):
        places = divided(indices, width)
        indices.add_(chosen.gather(1, places).sub_(places), alpha=width)
    return indices


def at_least(values: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """`values >= bounds` as 1.0 and 0.0. Summing booleans would widen the whole tensor to int64."""
    return torch.ge(values, bounds, out=torch.empty_like(values))
