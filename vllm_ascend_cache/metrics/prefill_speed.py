"""How long this engine takes to compute one prompt token."""

# A sample loses most of its weight once steps with this much more weight have run: 16 steps of 2,048 tokens.
_MEMORY = 16 * 2048**2
# An engine that always has a prefill in flight must take a sample too.
_MOST_STEPS_IN_A_SAMPLE = 16


class PrefillSpeed:
    """Is told of prefill steps only.

    Under async scheduling a step starts before the one ahead of it ends, and the scheduler cannot see where
    one's time ends and the other's begins. So steps that overlap make one sample.
    """

    def __init__(self) -> None:
        # None until the first sample.
        self.seconds_per_token: float | None = None
        self._weight = 0.0
        self._num_in_flight = self._num_steps = self._num_tokens = 0
        self._began_at = 0.0

    def step_starts(self, now: float) -> None:
        if not self._num_in_flight:
            self._began_at = now
        self._num_in_flight += 1

    def step_ends(self, now: float, num_tokens: int) -> None:
        self._num_in_flight -= 1
        self._num_steps += 1
        self._num_tokens += num_tokens
        if self._num_in_flight and self._num_steps < _MOST_STEPS_IN_A_SAMPLE:
            return
        # Steps are weighted as in a least-squares fit.
        # A small step's time is mostly its fixed cost, which no hit saves.
        weight = self._num_tokens**2 / self._num_steps
        self._weight = min(self._weight, _MEMORY) + weight
        before, sample = self.seconds_per_token or 0.0, (now - self._began_at) / self._num_tokens
        self.seconds_per_token = before + (sample - before) * weight / self._weight
        self._began_at, self._num_steps, self._num_tokens = now, 0, 0
