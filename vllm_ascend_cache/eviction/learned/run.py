"""Consecutive blocks that share a rank, so that most work is done once a run and not once a block."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple

from vllm_ascend_cache.eviction.order import Key

# The weight of the latest gap in a reuse interval.
_LATEST_GAP_WEIGHT = 0.3


class History(NamedTuple):
    """What is known of a block's past."""

    hits: int = 0
    # The typical gap between its uses, on the clock of the `ReuseModel`. None without a hit.
    reuse_interval: float | None = None
    is_answer: bool = False
    # While it is in use by one request alone: the run that it was taken from.
    source: "Run | None" = None

    def after_hit(self, gap: float, is_answer: bool, source: "Run | None" = None) -> "History":
        # The mean is taken of square roots, so that one long pause does not outweigh many short ones.
        weight = max(_LATEST_GAP_WEIGHT, 1 / (self.hits + 1))
        root = weight * gap**0.5 + (1 - weight) * (self.reuse_interval or 0) ** 0.5
        return History(self.hits + 1, root**2, is_answer, source)


@dataclass(slots=True, eq=False)
class Run(Generic[Key]):
    """Keys that were released together with one history, and were not asked for since.

    head [ idle, up to num_idle | evicted, but remembered ] tail
    """

    keys: list[Key]
    history: History
    # Its row of the life table, and when it was put there.
    row: int
    released_at: float
    num_idle: int
    # How many keys, from the head, LRU would still hold.
    num_in_lru: int
    # Whether a prompt ended with it, and the run of that prompt's answer.
    ends_prompt: bool = False
    answer: "Run[Key] | None" = None

    def is_idle(self, key: Key) -> bool:
        """For one of this run's keys. Few runs are partly evicted, so this seldom searches."""
        return self.num_idle > 0 and key not in self.keys[self.num_idle :]

    def remove(self, keys: list[Key]) -> tuple[list[Key], int, int]:
        """Take out some of this run's keys. Returns the evicted ones, how many were idle, and how many LRU held."""
        count = len(keys)
        if self.keys[:count] == keys:
            num_idle, num_in_lru = min(count, self.num_idle), min(count, self.num_in_lru)
            evicted = keys[num_idle:]
            del self.keys[:count]
        else:
            leaving = set(keys)
            num_idle = len(leaving.intersection(self.keys[: self.num_idle]))
            num_in_lru = len(leaving.intersection(self.keys[: self.num_in_lru]))
            evicted = [key for key in self.keys[self.num_idle :] if key in leaving]
            self.keys = [key for key in self.keys if key not in leaving]
        self.num_idle -= num_idle
        self.num_in_lru -= num_in_lru
        return evicted, num_idle, num_in_lru


class Branches:
    """Which idle runs continue the prefix that ends at a key. They are useless without it, so they go first.

    A run is only ever attached to a key that is released after it or with it, so there are no cycles.
    """

    def __init__(self) -> None:
        self._runs_after: dict[Hashable, OrderedDict[Run, None]] = {}
        self._parent_of: dict[Run, Hashable] = {}

    def attach(self, run: Run, parent: Hashable) -> None:
        self.detach(run)
        self._parent_of[run] = parent
        self._runs_after.setdefault(parent, OrderedDict())[run] = None

    def detach(self, run: Run) -> None:
        if run in self._parent_of:
            parent = self._parent_of.pop(run)
            del self._runs_after[parent][run]
            if not self._runs_after[parent]:
                del self._runs_after[parent]

    def is_continued(self, run: Run) -> bool:
        return run.keys[run.num_idle - 1] in self._runs_after

    def free_end(self, run: Run[Key], limit: int) -> tuple[Run[Key], list[Key]]:
        """From 1 to `limit` idle keys that nothing continues, tail first, in `run` or in a run that continues it."""
        while branches := self._runs_after.get(run.keys[run.num_idle - 1]):
            run = next(iter(branches))
        keys = run.keys[max(0, run.num_idle - limit) : run.num_idle]
        keys.reverse()
        for fork in filter(self._runs_after.__contains__, keys):
            return run, keys[: keys.index(fork)]
        return run, keys
