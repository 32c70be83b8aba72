"""Learns from the traffic how soon each kind of block is asked for again.

Time is counted in blocks that LRU would have missed, not in seconds. So neither the speed of
the traffic nor our own choices move the clock, and LRU keeps a block for about one capacity.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from vllm_ascend_cache.eviction.learned.rates import RateEstimator

_BINS_PER_DOUBLING = 2
# Each release moves the clock by the mean misses of about this many, so one long prompt upsets no reuse interval.
_RELEASES_IN_PACE = 128
_RELEASES_IN_NEW_PACE = 8
# The ranks are worked out at most once an epoch. The floors keep that cheap for a small pool, and for long prompts.
_EPOCHS_PER_CAPACITY = 4
_MIN_EPOCH = 512
_MIN_RUNS_PER_RANKING = 32
_HORIZON_EPOCHS = 256
# Evidence loses half its weight when both have passed.
_HALF_LIFE_EPOCHS = 128
_HALF_LIFE_RUNS = 4096
# Until there is evidence, this share of blocks is taken to return each time that their age grows e-fold.
_PRIOR_RETURNS = 0.25
# A row's newest blocks may go before its oldest only after this many runs, of any row, were seen to return later.
_LATE_RETURNS_NEEDED = 4
_TINY = np.finfo(float).tiny


class ReuseModel:
    """A life table with a row for each kind and reuse interval: at each age, the returns and the time spent waiting.

    A block is watched from its release until it is asked for or forgotten, whether or
    not it was evicted meanwhile. So what is learnt does not depend on what was kept.

    A block's worth is the most hits per unit of time that keeping it longer can bring,
    over all lengths of stay (its Gittins index). Where all rows behave alike and returns
    thin out with age, ranking by worth is LRU.
    """

    def __init__(self, capacity: int, prior_odds: Sequence[float]) -> None:
        """`prior_odds` says how much likelier each kind is to return, before any evidence."""
        self.now = self._pace = 0.0
        self._num_releases = 0
        self._epoch = self._ranked_in = self._num_new_runs = 0
        self.epoch_length = max(_MIN_EPOCH, capacity // _EPOCHS_PER_CAPACITY)

        youngest, horizon = capacity / 16, self.epoch_length * _HORIZON_EPOCHS
        num_bins = math.ceil(math.log2(horizon / youngest) * _BINS_PER_DOUBLING)
        ends = np.geomspace(youngest, horizon, num_bins)
        starts = np.append(0, ends[:-1])
        middles = (starts + ends) / 2
        self._bin_ends: list[float] = ends.tolist()
        self._widths = ends - starts
        self._stays = np.triu(np.ones((num_bins, num_bins)))
        # None, one for each bin, and any past the horizon.
        self._num_intervals = num_bins + 2
        prior_rates = _PRIOR_RETURNS / (middles + capacity)
        self._estimator = RateEstimator(prior_rates, np.array(prior_odds), self._widths, self._num_intervals)

        # The time spent in each bin by a block whose watch ended in a given bin, and by one of a given cohort.
        # The last row of each stands for any age past the horizon.
        cohort_ages = (np.arange(_HORIZON_EPOCHS + 1) + 0.5) * self.epoch_length
        self._wait_of_ended = np.clip(np.append(middles, horizon)[:, None] - starts, 0, self._widths)
        self._wait_of_cohort = np.clip(cohort_ages[:, None] - starts, 0, self._widths)

        num_rows = len(prior_odds) * self._num_intervals
        # By row and the epoch of their release, in a ring. The last column has those past the horizon.
        self._watched = np.zeros((num_rows, _HORIZON_EPOCHS + 1))
        self._just_returned = np.zeros((num_rows, num_bins + 1))
        self._just_forgotten = np.zeros((num_rows, num_bins + 1))
        self._returns = np.zeros((num_rows, num_bins))
        self._waits = np.zeros((num_rows, num_bins))
        self._waits_of_watched = np.zeros((num_rows, num_bins))
        self._num_blocks = self._num_runs = 1.0
        self._rank()

    def row_of(self, kind: int, reuse_interval: float | None) -> int:
        grade = 0 if reuse_interval is None else 1 + bisect_right(self._bin_ends, reuse_interval)
        return kind * self._num_intervals + grade

    def worth(self, row: int, released_at: float) -> float:
        return (self._worth.get(row) or self._rank_row(row))[self._age_bin(released_at)]

    def worth_if_newest(self, row: int, released_at: float) -> float:
        """Infinite without the evidence that it takes to evict a row's newest blocks before its oldest."""
        return self.worth(row, released_at) if self._has_late_returns[self._age_bin(released_at)] else math.inf

    def watch(self, row: int, num_blocks: int) -> None:
        self._watched[row, self._epoch % _HORIZON_EPOCHS] += num_blocks
        self._num_blocks += num_blocks
        self._num_runs += 1
        self._num_new_runs += 1

    def end_watch(self, row: int, released_at: float, num_blocks: int, *, returned: bool) -> None:
        epoch = int(released_at // self.epoch_length)
        self._watched[row, epoch % _HORIZON_EPOCHS if self._epoch - epoch < _HORIZON_EPOCHS else -1] -= num_blocks
        (self._just_returned if returned else self._just_forgotten)[row, self._age_bin(released_at)] += num_blocks

    def advance(self, num_misses: int) -> None:
        """Call at each release, with the misses since the last."""
        self._num_releases += 1
        self._pace += (num_misses - self._pace) / min(self._num_releases, _RELEASES_IN_PACE)
        self.now += self._pace
        while self._epoch < self.now // self.epoch_length:
            if self._num_new_runs >= _MIN_RUNS_PER_RANKING:
                self._learn()
            self._epoch += 1
            oldest = self._epoch % _HORIZON_EPOCHS
            self._watched[:, -1] += self._watched[:, oldest]
            self._watched[:, oldest] = 0

    def doubt(self) -> None:
        """The traffic has changed: give most of the weight to what comes next."""
        self._fade(0.25)
        self._num_releases = min(self._num_releases, _RELEASES_IN_NEW_PACE)

    def _age_bin(self, released_at: float) -> int:
        return bisect_right(self._bin_ends, self.now - released_at)

    def _fade(self, factor: float) -> None:
        self._returns *= factor
        self._waits *= factor
        self._num_blocks = 1 + (self._num_blocks - 1) * factor
        self._num_runs = 1 + (self._num_runs - 1) * factor

    def _learn(self) -> None:
        """Take in what has happened up to the end of this epoch."""
        half_lives = min((self._epoch - self._ranked_in) / _HALF_LIFE_EPOCHS, self._num_new_runs / _HALF_LIFE_RUNS)
        self._ranked_in, self._num_new_runs = self._epoch, 0
        self._fade(0.5**half_lives)

        cohorts = np.append((self._epoch - np.arange(_HORIZON_EPOCHS)) % _HORIZON_EPOCHS, _HORIZON_EPOCHS)
        # Not `@`: for a product of this size, BLAS would start a thread on every core.
        rows = np.flatnonzero(self._watched.any(axis=1))
        waits_of_watched = np.zeros_like(self._waits)
        waits_of_watched[rows] = np.einsum("rc,cb->rb", self._watched[rows], self._wait_of_cohort[cohorts])
        self._returns += self._just_returned[:, :-1]
        self._waits += np.einsum("rc,cb->rb", self._just_returned + self._just_forgotten, self._wait_of_ended)
        self._waits += waits_of_watched - self._waits_of_watched
        self._waits_of_watched = waits_of_watched
        self._just_returned.fill(0)
        self._just_forgotten.fill(0)
        self._rank()

    def _rank(self) -> None:
        # Blocks return in runs, so one run's worth of blocks is one observation, whatever the block size.
        observation = self._num_blocks / self._num_runs
        shape = -1, self._num_intervals, len(self._widths)
        rates = self._estimator.estimate(self._returns.reshape(shape), self._waits.reshape(shape), observation)
        self._rates = rates.reshape(self._returns.shape)
        # By row and age. Few rows occur at any one time, so each is ranked when it is first asked for.
        self._worth: dict[int, list[float]] = {}
        late_returns = self._returns.sum() - self._returns.sum(axis=0).cumsum()
        self._has_late_returns = [*(late_returns > _LATE_RETURNS_NEEDED * observation).tolist(), False]

    def _rank_row(self, row: int) -> list[float]:
        # The cap keeps the share that survives all bins above zero.
        hazard = np.minimum(self._rates[row] * self._widths, 5)
        hits = np.exp(hazard - hazard.cumsum()) * -np.expm1(-hazard)
        # Axes: age now, age at which the stay would end.
        hits_by_stay = (hits * self._stays).cumsum(axis=1)
        time_by_stay = (hits * self._widths / hazard * self._stays).cumsum(axis=1)
        worth = self._worth[row] = [*(hits_by_stay / np.maximum(time_by_stay, _TINY)).max(axis=1).tolist(), 0.0]
        return worth
