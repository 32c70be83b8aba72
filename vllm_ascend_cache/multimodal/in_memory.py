"""A cache in one process's own memory."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from cachetools import LRUCache

from vllm_ascend_cache.metrics.group import MetricGroup

Value = TypeVar("Value")


class MemoryCache(Generic[Value]):
    """Holds at most `budget` bytes, and evicts the least recently used. Any thread may call it."""

    def __init__(self, budget: int, size_of: Callable[[Value], int], metrics: MetricGroup | None = None) -> None:
        self.budget = budget
        self._size_of = size_of
        self._metrics = metrics
        self._items: LRUCache[str, Value] = LRUCache(budget, size_of)
        self._lock = threading.Lock()

    @property
    def num_bytes(self) -> int:
        return int(self._items.currsize)

    def get_many(self, keys: Iterable[str]) -> dict[str, Value]:
        """Those that are here. They count as just used, the last the most recently."""
        with self._lock:
            return {key: self._items[key] for key in keys if key in self._items}

    def put_many(self, items: Mapping[str, Value]) -> list[str]:
        """Returns the keys that made way. An item larger than the budget is skipped, and evicts nothing."""
        evicted = []
        with self._lock:
            for key, value in items.items():
                if self._items.get(key) is None and (size := self._size_of(value)) <= self.budget:
                    while self.num_bytes + size > self.budget:
                        evicted.append(self._items.popitem()[0])
                    self._items[key] = value
            self._report(len(evicted))
        return evicted

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._report(0)

    def _report(self, num_evicted: int) -> None:
        if self._metrics:
            self._metrics.add(evictions=num_evicted)
            self._metrics.set(bytes=self.num_bytes)
