"""What a step costs on this engine, learned from the times of its own steps."""

from collections import deque
from collections.abc import Iterable
from math import inf, sqrt
from operator import add, mul
from typing import NamedTuple

import numpy as np

# Of steps with a prefill, and as many again of those without.
_NUM_SAMPLES = 48
_WEIGHT_KEPT_PER_SAMPLE = 0.97
_TOLERATED_ERROR = 0.05
# Shares a cost out evenly where the samples cannot tell its causes apart.
_RIDGE = 1e-7


class Work(NamedTuple):
    num_steps: int = 0
    num_decodes: int = 0
    # The tokens whose KV the requests had before the step, and so read.
    num_context_tokens: int = 0
    num_prefill_tokens: int = 0
    # For each prefill token, the tokens before it.
    num_attended_tokens: float = 0

    @classmethod
    def of_step(cls, num_decodes: int, num_context_tokens: int, chunks: Iterable[tuple[int, int]] = ()) -> "Work":
        """The context is that of the decodes. A chunk is its start and its length."""
        num_prefill_tokens, num_attended_tokens = 0, 0.0
        for start, num_tokens in chunks:
            num_context_tokens += start
            num_prefill_tokens += num_tokens
            num_attended_tokens += num_tokens * (start + num_tokens / 2)
        return cls(1, num_decodes, num_context_tokens, num_prefill_tokens, num_attended_tokens)


class Prices(NamedTuple):
    """Seconds for one of each of the things that `Work` counts."""

    step: float
    decode: float
    context_token: float
    prefill_token: float
    attended_token: float

    def of(self, work: Work) -> float:
        return sum(map(mul, self, work))

    def of_chunk(self, start: int, num_tokens: int) -> float:
        per_token = self.prefill_token + self.attended_token * (start + num_tokens / 2)
        return self.context_token * start + num_tokens * per_token

    def num_tokens_within(self, seconds: float, start: int) -> float:
        """The longest chunk from `start` that takes no more."""
        seconds -= self.context_token * start
        if seconds <= 0:
            return 0
        first = self.prefill_token + self.attended_token * start
        mean = (first + sqrt(first**2 + 2 * self.attended_token * seconds)) / 2
        return seconds / mean if mean else inf


class StepCosts:
    """Fits `Prices` to the times between the ends of steps.

    Under async scheduling, such a time belongs to the step that has ended if the device works behind the engine's back,
    and to the step that has started if launching it blocks. So both are priced, and a step costs the sum of the two.
    """

    def __init__(self, seconds_of_interest: float) -> None:
        """The prices must be right for steps of about that length."""
        self._shortest = seconds_of_interest / 8
        # Each holds the work that started, the work that ended, and the seconds.
        self._with_prefill: deque[tuple[float, ...]] = deque(maxlen=_NUM_SAMPLES)
        self._without_prefill: deque[tuple[float, ...]] = deque(maxlen=_NUM_SAMPLES)
        self._fit: list[float] = []
        self._prices: Prices | None = None
        self._is_outdated = False
        self._num_in_flight = 0
        self._since = 0.0
        self._started: Iterable[float] | None = Work()

    def prices(self) -> Prices | None:
        """None until a prefill has been timed."""
        if self._is_outdated and self._with_prefill:
            self._fit, self._is_outdated = self._solve(), False
            self._prices = Prices(*map(add, self._fit, self._fit[len(Prices._fields) :]))
        return self._prices

    def step_starts(self, now: float, work: Work | None) -> None:
        """`work` is None for a step that also does something else, whose time then teaches nothing."""
        if not self._num_in_flight:
            self._since, self._started = now, work
        else:
            self._started = work and self._started and tuple(map(add, self._started, work))
        self._num_in_flight += 1

    def step_ends(self, now: float, work: Work | None) -> None:
        self._num_in_flight -= 1
        if work and self._started and now > self._since:
            self._learn(Work._make(self._started), work, now - self._since)
        self._since, self._started = now, Work()

    def _learn(self, started: Work, ended: Work, seconds: float) -> None:
        sample = (*started, *ended, seconds)
        has_prefill = started.num_prefill_tokens + ended.num_prefill_tokens > 0
        (self._with_prefill if has_prefill else self._without_prefill).append(sample)
        expected = sum(map(mul, self._fit, sample))
        is_wrong = abs(expected - seconds) > _TOLERATED_ERROR * seconds and max(expected, seconds) > self._shortest
        self._is_outdated |= is_wrong or (has_prefill and len(self._with_prefill) < _NUM_SAMPLES)

    def _solve(self) -> list[float]:
        """Least squares of the relative errors, in which a step that something has held up counts for little."""
        groups = self._with_prefill, self._without_prefill
        samples = np.array([sample for group in groups for sample in group])
        ages = np.concatenate([np.arange(len(group))[::-1] for group in groups])
        samples *= (_WEIGHT_KEPT_PER_SAMPLE**ages / np.maximum(samples[:, -1], self._shortest))[:, None]
        scales = np.linalg.norm(samples[:, :-1], axis=0)
        scales[scales == 0] = 1
        amounts = samples[:, :-1] / scales
        products, targets = amounts.T @ amounts + _RIDGE * np.eye(len(scales)), amounts.T @ samples[:, -1]
        # Nothing makes a step faster, so a cause whose price comes out negative is left out.
        while (prices := np.linalg.solve(products, targets)).min() < 0:
            worst = prices.argmin()
            products[worst, :] = products[:, worst] = targets[worst] = 0
            products[worst, worst] = 1
        return list(map(float, prices / scales))
