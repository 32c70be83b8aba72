"""A cache in one process's own memory."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from cachetools import LRUCache

from vllm_ascend_cache.metrics.group import MetricGroup

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class MemoryCache(Generic[Key, Value]):
    """Holds at most `budget` bytes, and evicts the least recently used. Any thread may call it."""

    def __init__(self, budget: int, size_of: Callable[[Value], int], metrics: MetricGroup | None = None) -> None:
        self.budget = budget
        self._size_of = size_of
        self._metrics = metrics
        self._items: LRUCache[Key, Value] = LRUCache(budget, size_of)
        self._lock = threading.Lock()

    @property
    def num_bytes(self) -> int:
        return int(self._items.currsize)

    def get_many(self, keys: Iterable[Key]) -> dict[Key, Value]:
        """Those that are here. They count as just used, the last the most recently."""
        with self._lock:
            return {key: self._items[key] for key in keys if key in self._items}

    def put_many(self, items: Mapping[Key, Value]) -> None:
        """An item larger than the budget is skipped, and evicts nothing."""
        num_evicted = 0
        with self._lock:
            for key, value in items.items():
                if self._items.get(key) is None and (size := self._size_of(value)) <= self.budget:
                    while self.num_bytes + size > self.budget:
                        self._items.popitem()
                        num_evicted += 1
                    self._items[key] = value
            self._report(num_evicted)

    def drop(self, is_unwanted: Callable[[Key], bool]) -> None:
        with self._lock:
            for key in list(filter(is_unwanted, self._items)):
                del self._items[key]
            self._report(0)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._report(0)

    def _report(self, num_evicted: int) -> None:
        if self._metrics:
            self._metrics.add(evictions=num_evicted)
            self._metrics.set(bytes=self.num_bytes)
