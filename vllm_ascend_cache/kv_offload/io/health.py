"""Whether a tier's storage is worth asking."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.storage.base import Unreachable
from vllm_ascend_cache.storage.format import Damaged

_SECONDS_PER_WARNING = 60


class TierHealth:
    """A circuit breaker. The I/O threads keep it, since it must also work while the engine is idle."""

    def __init__(self, name: str, metrics: MetricGroup, timeout: float, runtime: Runtime) -> None:
        # Set when the storage is out of reach. The monitor clears it once the storage answers.
        self.is_down = False
        # The storage has yet to confirm a reset.
        self.is_resetting = False
        self._name = name
        self._metrics = metrics
        self._timeout = timeout
        self._now = runtime.now
        self._busy_since: dict[int, float] = {}
        self._warned_at: dict[type, float] = {}
        self._reported: str | None = None
        self._reporting = threading.Lock()

    @property
    def is_usable(self) -> bool:
        return self._obstacle() is None

    def report(self) -> None:
        """Bring the `up` gauge and the log up to date. Any thread may call it."""
        if self._obstacle() == self._reported:
            return
        with self._reporting:
            before, self._reported = self._reported, self._obstacle()
            self._metrics.set(up=self._reported is None)
            if self._reported and not before:
                logger.warning("KV tier %r is suspended: its storage %s.", self._name, self._reported)
            elif before and not self._reported:
                logger.info("KV tier %r is back.", self._name)

    @contextmanager
    def counting_failure(self, action: str) -> Iterator[None]:
        """Whatever goes wrong in the storage or its client is a miss, and must not end the thread."""
        try:
            yield
        except Exception as error:
            self._metrics.add(**{"damaged_blocks" if isinstance(error, Damaged) else "errors": 1})
            if self._now() - self._warned_at.get(type(error), -inf) > _SECONDS_PER_WARNING:
                self._warned_at[type(error)] = self._now()
                is_bug = not isinstance(error, Damaged | OSError)
                logger.warning("KV tier %r could not %s: %s", self._name, action, error, exc_info=is_bug)
            if isinstance(error, Unreachable):
                self.is_down = True
                self.report()

    @contextmanager
    def timing(self, action: str) -> Iterator[None]:
        """As `counting_failure`. For as long as the call is past the timeout, the tier is not used."""
        self._busy_since[threading.get_ident()] = self._now()
        with self.counting_failure(action):
            yield
        del self._busy_since[threading.get_ident()]

    def _obstacle(self) -> str | None:
        if self.is_down:
            return "is out of reach"
        if self._busy_since and min(self._busy_since.copy().values(), default=inf) < self._now() - self._timeout:
            return f"has not answered for {self._timeout:g} s"
        return "has not confirmed a reset" if self.is_resetting else None
