"""A cache in one process's own memory."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.metrics.group import MetricGroup

Value = TypeVar("Value")


class MemoryCache(Generic[Value]):
    """Holds at most `budget` bytes, and evicts the least recently used. Any thread may call it."""

    def __init__(self, budget: int, size_of: Callable[[Value], int], metrics: MetricGroup | None = None) -> None:
        self.budget = budget
        self.num_bytes = 0
        self._size_of = size_of
        self._metrics = metrics
        self._items: dict[str, tuple[Value, int]] = {}
        self._policy: RetentionPolicy[str] = RetentionPolicy("lru", 1)
        self._lock = threading.Lock()

    def get_many(self, keys: Iterable[str]) -> dict[str, Value]:
        """Those that are here. They count as just used, the last the most recently."""
        with self._lock:
            found = {key: self._items[key][0] for key in keys if key in self._items}
            self._touch(list(found))
        return found

    def put_many(self, items: Mapping[str, Value]) -> list[str]:
        """Returns the keys that made way. An item larger than the budget is skipped, and evicts nothing."""
        evicted = []
        with self._lock:
            for key, value in items.items():
                if key not in self._items:
                    if (size := self._size_of(value)) > self.budget:
                        continue
                    while self.num_bytes + size > self.budget:
                        evicted += self._policy.evict(1)
                        self.num_bytes -= self._items.pop(evicted[-1])[1]
                    self._items[key] = value, size
                    self.num_bytes += size
                self._touch([key])
            self._report(len(evicted))
        return evicted

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._policy.clear()
            self.num_bytes = 0
            self._report(0)

    def _touch(self, keys: list[str]) -> None:
        self._policy.use(keys)
        self._policy.release(keys)

    def _report(self, num_evicted: int) -> None:
        if self._metrics:
            self._metrics.add(evictions=num_evicted)
            self._metrics.set(bytes=self.num_bytes)
