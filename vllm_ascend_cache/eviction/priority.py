"""Which keys have a priority, until when, and within what budget."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic

from vllm_ascend_cache.eviction.order import Key

# A deadline, then a serial number, so that a prefix's tail expires before its head.
Term = tuple[float, int]


class Grants(Generic[Key]):
    """A key holds one grant for each level that it was given.

    Requests share heads. If a short, high grant replaced a long, low one, a head
    would expire before its tail; if they merged, the high one would never end.
    """

    def __init__(self, budget: int, on_change: Callable[[Key], None]) -> None:
        """`on_change` hears of each key whose level may have changed."""
        self.num_blocks = 0
        self._budget = budget
        self._on_change = on_change
        self._terms: dict[int, OrderedDict[Key, Term]] = {}
        self._levels: dict[Key, tuple[int, ...]] = {}
        self._weights: dict[Key, int] = {}
        self._num_grants = 0
        self._serial = itertools.count()
        # Renewing a grant leaves its entry here, to be pushed again when it comes up.
        self._deadlines: list[tuple[Term, int, Key]] = []

    def level(self, key: Key) -> int:
        return max(self._levels.get(key, (0,)))

    def grant(self, weighted_keys: Iterable[tuple[Key, int]], level: int, deadline: float) -> None:
        """Keys come tail first, each with the number of blocks that it keeps."""
        for key, weight in weighted_keys:
            terms = self._terms.setdefault(level, OrderedDict())
            if (old := terms.pop(key, None)) is not None:
                terms[key] = (max(deadline, old[0]), next(self._serial))
                continue
            terms[key] = term = (deadline, next(self._serial))
            heapq.heappush(self._deadlines, (term, level, key))
            self._num_grants += 1
            self._levels[key] = (*self._levels.get(key, ()), level)
            self.num_blocks += weight - self._weights.get(key, 0)
            self._weights[key] = weight
            self._on_change(key)
        self._keep_to_budget()
        if len(self._deadlines) > 2 * self._num_grants + 64:
            self._deadlines = [(term, at, key) for at, terms in self._terms.items() for key, term in terms.items()]
            heapq.heapify(self._deadlines)

    def add_weight(self, key: Key, num_blocks: int) -> None:
        if key in self._weights:
            self._weights[key] += num_blocks
            self.num_blocks += num_blocks
            self._keep_to_budget()

    def revoke(self, key: Key) -> None:
        for level in self._levels.get(key, ()):
            self._end(key, level)

    def expire(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0][0] <= now:
            term, level, key = heapq.heappop(self._deadlines)
            current = self._terms[level].get(key) if level in self._terms else None
            if current == term:
                self._end(key, level)
            elif current is not None:
                heapq.heappush(self._deadlines, (current, level, key))

    def _keep_to_budget(self) -> None:
        while self.num_blocks > self._budget:
            level = min(self._terms)
            self._end(next(iter(self._terms[level])), level)

    def _end(self, key: Key, level: int) -> None:
        del self._terms[level][key]
        if not self._terms[level]:
            del self._terms[level]
        self._num_grants -= 1
        if others := tuple(other for other in self._levels[key] if other != level):
            self._levels[key] = others
        else:
            del self._levels[key]
            self.num_blocks -= self._weights.pop(key)
        self._on_change(key)
