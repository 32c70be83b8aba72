"""Estimates how often blocks return at each age, from a life table in which most cells have little evidence.

A table's axes are kind, reuse interval and age. The last two are graded in the same steps, and interval 0 is none.
"""

import numpy as np

# The weight of the guess that a reuse interval foretells nothing, in runs that returned.
_NO_INTERVAL_WEIGHT = 8


class RateEstimator:
    """A rate has two factors: one for the kind at this age, and one for the age relative to the reuse interval.

    So all conversations teach the same lesson, whatever their speed. Where an interval foretells nothing, the second
    factor stays at 1. Each factor is fitted with the other held fixed, one round for each call.
    """

    def __init__(self, prior_rates: np.ndarray, prior_odds: np.ndarray, widths: np.ndarray, num_intervals: int) -> None:
        """`prior_rates` and `widths` are by age, and `prior_odds` by kind."""
        self._prior_rates, self._prior_odds, self._widths = prior_rates, prior_odds[:, None], widths
        # By interval and age: how early or late that is.
        self._lateness = np.arange(len(widths)) + np.arange(num_intervals - 1)[::-1, None]
        self._timing = np.ones((num_intervals, len(widths)))

    def estimate(self, returns: np.ndarray, waits: np.ndarray, observation: float) -> np.ndarray:
        """Returns per unit of waiting. `observation` is the number of blocks that count as one piece of evidence."""
        returns = _blur(returns)
        # A cohort's age is known only roughly, so correcting it can overshoot.
        waits = _blur(waits.clip(min=0) / self._widths) * self._widths
        by_kind = self._by_kind(returns.sum(axis=1), (waits * self._timing).sum(axis=1), observation)[:, None]

        weight = _NO_INTERVAL_WEIGHT * observation
        timing = (self._by_lateness(returns) + weight) / (self._by_lateness(waits * by_kind) + weight)
        self._timing[1:] = timing[self._lateness]
        return by_kind * self._timing

    def _by_kind(self, returns: np.ndarray, waits: np.ndarray, observation: float) -> np.ndarray:
        """With little evidence a kind follows all kinds, and those follow the prior."""
        prior_wait = observation * self._widths
        overall = (returns.sum(axis=0) + prior_wait * self._prior_rates) / (waits.sum(axis=0) + prior_wait)
        expected = waits * overall
        odds = (returns.sum(axis=1, keepdims=True) + observation * self._prior_odds) / (
            expected.sum(axis=1, keepdims=True) + observation
        )
        return overall * (returns + observation * odds) / (expected + observation)

    def _by_lateness(self, table: np.ndarray) -> np.ndarray:
        return np.bincount(self._lateness.ravel(), table[:, 1:].sum(axis=0).ravel())


def _blur(table: np.ndarray) -> np.ndarray:
    """Let each age borrow evidence from its neighbours."""
    blurred = table.copy()
    blurred[..., 1:] += table[..., :-1] / 2
    blurred[..., :-1] += table[..., 1:] / 2
    return blurred
