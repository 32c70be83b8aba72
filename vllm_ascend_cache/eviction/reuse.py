"""Learns from the traffic how soon each kind of block is asked for again.

Time is counted in blocks that LRU would have missed, not in seconds. So neither the speed of
the traffic nor our own choices move the clock, and LRU keeps a block for about one capacity.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

_BINS_PER_DOUBLING = 2
# The ranks are worked out once an epoch. The floor keeps that cheap for each block of a small pool.
_EPOCHS_PER_CAPACITY = 4
_MIN_EPOCH = 512
_HORIZON_EPOCHS = 256
_HALF_LIFE_EPOCHS = 128
# Until there is evidence, this share of blocks is taken to return each time that their age grows e-fold.
_PRIOR_RETURNS = 0.25
# A kind's newest blocks may go before its oldest only after this many runs, of any kind, were seen to return later.
_LATE_RETURNS_NEEDED = 4


class ReuseModel:
    """A life table for each kind of block: at each age, the returns seen and the time spent waiting for them.

    A block is watched from its release until it is asked for or forgotten, whether or
    not it was evicted meanwhile. So what is learnt does not depend on what was kept.

    A block's worth is the most hits per unit of time that keeping it longer can bring,
    over all lengths of stay (its Gittins index). Where all kinds behave alike and returns
    thin out with age, ranking by worth is LRU.
    """

    def __init__(self, capacity: int, prior_odds: Sequence[float]) -> None:
        """`prior_odds` says how much likelier each kind is to return, before any evidence."""
        self.now = 0
        self._epoch = 0
        self._epoch_length = max(_MIN_EPOCH, capacity // _EPOCHS_PER_CAPACITY)

        youngest, horizon = capacity / 16, self._epoch_length * _HORIZON_EPOCHS
        num_bins = math.ceil(math.log2(horizon / youngest) * _BINS_PER_DOUBLING)
        ends = np.geomspace(youngest, horizon, num_bins)
        starts = np.append(0, ends[:-1])
        middles = (starts + ends) / 2
        self._bin_ends: list[float] = ends.tolist()
        self._widths = ends - starts
        self._prior_rate = _PRIOR_RETURNS / (middles + capacity)
        self._prior_odds = np.array(prior_odds)[:, None]
        self._stays = np.triu(np.ones((num_bins, num_bins)))

        # The time spent in each bin by a block whose watch ended in a given bin, and by one of a given cohort.
        # The last row of each stands for any age past the horizon.
        cohort_ages = (np.arange(_HORIZON_EPOCHS + 1) + 0.5) * self._epoch_length
        self._wait_of_ended = np.clip(np.append(middles, horizon)[:, None] - starts, 0, self._widths)
        self._wait_of_cohort = np.clip(cohort_ages[:, None] - starts, 0, self._widths)

        num_kinds = len(prior_odds)
        self._watched = np.zeros((num_kinds, _HORIZON_EPOCHS + 1))
        self._just_returned = np.zeros((num_kinds, num_bins + 1))
        self._just_forgotten = np.zeros((num_kinds, num_bins + 1))
        self._returns = np.zeros((num_kinds, num_bins))
        self._waits = np.zeros((num_kinds, num_bins))
        self._waits_of_watched = np.zeros((num_kinds, num_bins))
        self._num_blocks = self._num_runs = 1.0
        self._rank()

    def age_bin(self, released_at: int) -> int:
        """The column of `worth` and `worth_if_newest`, whose rows are kinds."""
        return bisect_right(self._bin_ends, self.now - released_at)

    def watch(self, kind: int, num_blocks: int) -> None:
        self._watched[kind, 0] += num_blocks
        self._num_blocks += num_blocks
        self._num_runs += 1

    def end_watch(self, kind: int, released_at: int, num_blocks: int, *, returned: bool) -> None:
        cohort = min(self._epoch - released_at // self._epoch_length, _HORIZON_EPOCHS)
        self._watched[kind, cohort] -= num_blocks
        (self._just_returned if returned else self._just_forgotten)[kind, self.age_bin(released_at)] += num_blocks

    def advance(self, num_ticks: int) -> None:
        self.now += num_ticks
        num_epochs = self.now // self._epoch_length - self._epoch
        if not num_epochs:
            return
        self._epoch += num_epochs
        for _ in range(num_epochs - 1):
            self._age_cohorts()
        waits_of_watched = self._watched @ self._wait_of_cohort
        self._age_cohorts()

        self._fade(0.5 ** (num_epochs / _HALF_LIFE_EPOCHS))
        self._returns += self._just_returned[:, :-1]
        self._waits += (self._just_returned + self._just_forgotten) @ self._wait_of_ended
        self._waits += waits_of_watched - self._waits_of_watched
        self._waits_of_watched = waits_of_watched
        self._just_returned.fill(0)
        self._just_forgotten.fill(0)
        self._rank()

    def doubt(self) -> None:
        """The traffic has changed: give most of the weight to what comes next."""
        self._fade(0.25)

    def _fade(self, factor: float) -> None:
        self._returns *= factor
        self._waits *= factor
        self._num_blocks = 1 + (self._num_blocks - 1) * factor
        self._num_runs = 1 + (self._num_runs - 1) * factor

    def _age_cohorts(self) -> None:
        self._watched[:, -1] += self._watched[:, -2]
        self._watched[:, 1:-1] = self._watched[:, :-2]
        self._watched[:, 0] = 0

    def _rank(self) -> None:
        # Blocks return in runs, so one run's worth of blocks is one observation, whatever the block size.
        observation = self._num_blocks / self._num_runs
        # The cap keeps the share that survives all bins above zero.
        hazard = np.minimum(self._return_rates(observation) * self._widths, 5)
        hits = np.exp(hazard - hazard.cumsum(axis=1)) * -np.expm1(-hazard)
        time_kept = hits * self._widths / hazard
        # Axes: kind, age now, age at which the stay would end.
        hits_by_stay = (hits[:, None, :] * self._stays).cumsum(axis=2)
        time_by_stay = (time_kept[:, None, :] * self._stays).cumsum(axis=2)
        worth = (hits_by_stay / np.maximum(time_by_stay, np.finfo(float).tiny)).max(axis=2)

        late_returns = self._returns.sum() - self._returns.sum(axis=0).cumsum()
        worth_if_newest = np.where(late_returns > _LATE_RETURNS_NEEDED * observation, worth, np.inf)
        self.worth: list[list[float]] = [[*row, 0.0] for row in worth.tolist()]
        self.worth_if_newest: list[list[float]] = [[*row, math.inf] for row in worth_if_newest.tolist()]

    def _return_rates(self, observation: float) -> np.ndarray:
        """Returns per unit of waiting. With little evidence a kind follows all kinds, and those follow the prior."""
        returns = _blur(self._returns)
        # A cohort's age is known only roughly, so correcting it can overshoot.
        waits = _blur(self._waits.clip(min=0) / self._widths) * self._widths
        prior_wait = observation * self._widths
        overall = (returns.sum(axis=0) + prior_wait * self._prior_rate) / (waits.sum(axis=0) + prior_wait)
        expected = waits * overall
        odds = (returns.sum(axis=1, keepdims=True) + observation * self._prior_odds) / (
            expected.sum(axis=1, keepdims=True) + observation
        )
        return overall * (returns + observation * odds) / (expected + observation)


def _blur(table: np.ndarray) -> np.ndarray:
    """Let each age borrow evidence from its neighbours."""
    blurred = table.copy()
    blurred[:, 1:] += table[:, :-1] / 2
    blurred[:, :-1] += table[:, 1:] / 2
    return blurred
