"""A number for each short passage of a prompt, which is the same wherever the passage stands."""

import numpy as np

LENGTH = 16
# One passage in 32 is sampled.
_SAMPLED_BELOW = np.uint64(1 << 59)
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)


def numbers_of(token_ids: np.ndarray) -> np.ndarray:
    """By the token at which a passage starts. They are no secure hashes."""
    # All sums and products wrap around.
    mixed = token_ids.astype(np.uint64, copy=False) * _ODD + _OTHER_ODD
    # Without this, a number would depend only on two small sums of the ids.
    mixed ^= mixed >> np.uint64(29)
    sums = np.zeros(len(mixed), np.uint64)
    # Products of neighbours make a passage's number depend on the order of its tokens.
    np.cumsum(mixed[:-1] * mixed[1:], out=sums[1:])
    return sums[LENGTH - 1 :] - sums[: max(0, len(sums) + 1 - LENGTH)]


def sample(numbers: np.ndarray) -> np.ndarray:
    """Where some of them start. The text itself picks them, so a shift does not change the choice."""
    return np.flatnonzero(numbers < _SAMPLED_BELOW)
