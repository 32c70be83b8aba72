"""Counts the rows that had no proper distribution, without ever waiting for the device."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from vllm_ascend_cache.sampling.rows import SATURATED

# vLLM has read a step's tokens long before it starts this many more, so that step's other copies are done too.
_STEPS_IN_FLIGHT = 16


class InvalidRows:
    """A row is invalid if its best logit is NaN, infinite or saturated. That covers a fully masked row."""

    def __init__(self, report: Callable[[int], None]) -> None:
        self._report = report
        self._pending: deque[torch.Tensor] = deque()

    def watch(self, peaks: torch.Tensor) -> None:
        """`peaks` is each row's best logit."""
        self._pending.append(peaks.to("cpu", non_blocking=True))
        self._count(leave=_STEPS_IN_FLIGHT)

    def flush(self) -> None:
        """Call only when the device has finished every step so far."""
        self._count(leave=0)

    def discard(self) -> None:
        """Forget the steps not yet counted: warm-up logits mean nothing."""
        self._pending.clear()

    def _count(self, leave: int) -> None:
        while len(self._pending) > leave:
            sound = np.abs(self._pending.popleft().float().numpy()) < SATURATED
            if not sound.all():
                self._report(int(sound.size - sound.sum()))
