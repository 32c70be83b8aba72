"""Tells rounding noise from a wrong block, by measuring both on the model that is being tested."""

import math
from typing import NamedTuple

# About one step of a float16 logit. Two cold runs can agree to the bit, where a hit still rounds in another way.
_LEAST_NOISE = 0.01
_MARGIN = 3


class Scale(NamedTuple):
    """Both are differences in logprob."""

    # Between cold runs of one prompt, in different batches.
    noise: float
    # The least that wrong tokens in one part of the prompt made.
    wrong_block: float

    @property
    def limit(self) -> float:
        """Half-way between the two on a logarithmic scale, but always well above the noise."""
        noise = max(self.noise, _LEAST_NOISE)
        return max(_MARGIN * noise, math.sqrt(noise * self.wrong_block))

    @property
    def can_tell(self) -> bool:
        """Whether a wrong block would be well above the limit."""
        return self.wrong_block >= 2 * self.limit
