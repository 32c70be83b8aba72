"""What one process knows of the erasures in all its tiers."""

import threading
from collections.abc import Callable, Iterable
from math import inf

from vllm_ascend_cache.storage.erasures import EVERY_MODEL, Erasures

# The tier that other hosts write to, and that may come back empty.
STORE = "store"
POLL_SECONDS = 0.25
# A reading of a record is trusted for this long. `store clear` sees to it that an erasure stays in a store for as
# long. So once the command has ended, every engine has either read the erasure or knows that it may have missed one.
TRUSTED_SECONDS = 2.0


class KnownErasures:
    """It only grows. The tiers' threads share it, so it works while the engine is idle."""

    def __init__(self, tiers: Iterable[str], now: Callable[[], float]) -> None:
        self.latest = Erasures()
        # When each tier was last asked for its record, if it answered.
        self.read_at = dict.fromkeys(tiers, -inf)
        # Called after each change, on the thread that made it.
        self.on_change: Callable[[], None] = lambda: None
        self.now = now
        self._lock = threading.Lock()

    @property
    def is_current(self) -> bool:
        """While it is not, a salted entry may have been erased unseen, and must be a miss. Ask before `latest`."""
        return min(self.read_at.values(), default=inf) >= self.now() - TRUSTED_SECONDS

    @property
    def would_notice_a_loss(self) -> bool:
        """Of the store's record, even after a restart. Until then, nothing salted may be written to a tier."""
        return STORE not in self.read_at or bool(self.latest.marks)

    @property
    def has_met_the_store(self) -> bool:
        """Until then, nothing salted may be cached at all."""
        return self.would_notice_a_loss or self.read_at[STORE] > -inf

    def reset_time(self, namespace: bytes) -> int:
        latest = self.latest
        return max(latest.reset_time(namespace), latest.times.get(EVERY_MODEL, 0) if STORE in self.read_at else 0)

    def add(self, erasures: Erasures) -> None:
        with self._lock:
            before = self.latest
            self.latest = after = before.merged_with(erasures)
        if after is not before:
            self.on_change()
