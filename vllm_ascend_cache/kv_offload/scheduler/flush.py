"""The time that a stopping engine has for its queued blocks, and the account of what became of them."""

import logging
from collections.abc import Sequence

from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.scheduler.host import HostTier
from vllm_ascend_cache.kv_offload.scheduler.secondary import SecondaryTier

FLUSH_SECONDS = 60
# With nothing queued, a writer that is scanning a directory or waiting for a dead store must not hold up the stop.
_IDLE_SECONDS = 1


class Flush:
    def __init__(self, host: HostTier, secondary: Sequence[SecondaryTier], runtime: Runtime) -> None:
        # From `begin`, so it includes the time that the last requests take.
        self.seconds: float = FLUSH_SECONDS
        self.is_reported = False
        self._host = host
        self._secondary = secondary
        self._now = runtime.now
        self._began: float | None = None
        # For each tier: the blocks that it had saved, and dropped, before the stop.
        self._before: list[tuple[int, int]] = []

    def begin(self) -> None:
        """Lift the write rate and start the clock. A second call does nothing."""
        if self._began is not None:
            return
        self._began = self._now()
        for tier in self._secondary:
            num_saved, num_dropped = tier.writer.num_saved, int(tier.metrics.values["dropped_blocks"])
            self._before.append((num_saved, num_dropped))
            if num_queued := tier.writer.num_offered - num_saved - num_dropped:
                message = "KV tier %r at shutdown: writing %d queued block(s), for up to %g s."
                logger.info(message, tier.name, num_queued, self.seconds)
            tier.writer.hurry()

    @property
    def seconds_left(self) -> float:
        return self.seconds if self._began is None else self._began + self.seconds - self._now()

    @property
    def seconds_to_wait(self) -> float:
        is_writing = any(tier.is_writing for tier in self._secondary)
        return self.seconds_left if is_writing else min(self.seconds_left, _IDLE_SECONDS)

    def report(self) -> None:
        """Whatever is not in a tier by now counts as lost."""
        assert self._began is not None
        self.is_reported, seconds = True, self._now() - self._began
        for tier, (saved_before, dropped_before) in zip(self._secondary, self._before, strict=True):
            num_saved = tier.writer.num_saved
            num_lost = tier.writer.num_offered - num_saved - dropped_before + self._host.num_leaving_the_device
            logger.log(
                logging.WARNING if num_lost else logging.INFO,
                "KV tier %r at shutdown: %d queued block(s) saved and %d lost, in %.1f s of the %g s allowed.",
                tier.name,
                num_saved - saved_before,
                num_lost,
                seconds,
                self.seconds,
            )
