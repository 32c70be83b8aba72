"""Eviction orders that know nothing of priority: what they share, and the two plain ones."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

MAX_COUNTED_HITS = 63


def history_limit(capacity: int) -> int:
    """How many evicted keys a cache of `capacity` blocks remembers."""
    return max(min(16 * capacity, 1 << 18), 1 << 16, capacity)


@dataclass(frozen=True, slots=True)
class Turn(Generic[Key]):
    """The blocks of a prompt that are its conversation's alone, head first."""

    earlier: list[Key]
    added: list[Key]


class Order(ABC, Generic[Key]):
    """Ranks the idle keys. The calls mean what `RetentionPolicy`'s do, but `evict` is never asked for too many."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __contains__(self, key: Key) -> bool:
        """Whether `key` is idle or in use."""

    @abstractmethod
    def is_in_use(self, key: Key) -> bool: ...

    @abstractmethod
    def has_seen(self, key: Key) -> bool: ...

    def would_go_at_once(self, key: Key) -> bool:
        """Whether `key` is in use, and is expected to be evicted as soon as it is released."""
        return False

    @abstractmethod
    def use(self, keys: Sequence[Key], is_answer: bool) -> list[Key]:
        """Returns those of `keys` that are remembered as evicted."""

    @abstractmethod
    def release(self, keys: Sequence[Key]) -> Turn[Key] | None:
        """Returns the turn, if they continue a conversation."""

    @abstractmethod
    def evict(self, count: int) -> list[Key]: ...

    @abstractmethod
    def discard(self, keys: Iterable[Key]) -> None: ...

    @abstractmethod
    def tables(self) -> Iterable[dict]:
        """Those that have an item for each key."""


class HitsThenRecency(Order[Key]):
    """Fewest hits first, then least recently used. Eviction forgets the hits. With `max_hits=0` this is LRU."""

    def __init__(self, capacity: int, leaders: Collection[Key], max_hits: int = MAX_COUNTED_HITS) -> None:
        """`leaders` is a live view of the keys that have a state."""
        self._leaders = leaders
        self._max_hits = max_hits
        self._history_limit = history_limit(capacity)
        # The last one takes `max_hits` or more. The choice is written inline, since a call doubles the time for a key.
        self._queues: list[OrderedDict[Key, None]] = [OrderedDict() for _ in range(max_hits + 1)]
        self._idle: dict[Key, int] = {}
        self._in_use: dict[Key, int] = {}
        self._evicted: OrderedDict[Key, bool] = OrderedDict()

    def __len__(self) -> int:
        return len(self._idle)

    def tables(self) -> Iterable[dict]:
        return *self._queues, self._idle, self._in_use, self._evicted

    def __contains__(self, key: Key) -> bool:
        return key in self._idle or key in self._in_use

    def is_in_use(self, key: Key) -> bool:
        return key in self._in_use

    def has_seen(self, key: Key) -> bool:
        return key in self or key in self._evicted

    def use(self, keys: Sequence[Key], is_answer: bool) -> list[Key]:
        returned = []
        for key in keys:
            if (hits := self._idle.pop(key, None)) is not None:
                del self._queues[hits if hits < self._max_hits else -1][key]
            elif (hits := self._in_use.get(key)) is None:
                hits = -1
                if self._evicted.pop(key, False):
                    returned.append(key)
            self._in_use[key] = hits + 1
        return returned

    def release(self, keys: Sequence[Key]) -> Turn[Key] | None:
        turn = self._turn(keys) if self._leaders else None
        for key in keys:
            if (hits := self._in_use.pop(key, None)) is not None:
                self._idle[key] = hits
                self._queues[hits if hits < self._max_hits else -1][key] = None
        return turn

    def evict(self, count: int) -> list[Key]:
        victims: list[Key] = []
        for queue in self._queues:
            victims += [queue.popitem(last=False)[0] for _ in range(min(count - len(victims), len(queue)))]
            if len(victims) == count:
                break
        for key in victims:
            del self._idle[key]
            self._evicted[key] = True
        for _ in range(len(self._evicted) - self._history_limit):
            self._evicted.popitem(last=False)
        return victims

    def discard(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._in_use.pop(key, None)
            if (hits := self._idle.pop(key, None)) is not None:
                del self._queues[hits if hits < self._max_hits else -1][key]

    def _turn(self, keys: Sequence[Key]) -> Turn[Key]:
        """Each earlier turn has one hit more than the next. A larger step is where other prompts branch off.

        Hits cannot tell the last turn from a document with one question so far, so that one is left out.
        """
        earlier, added, last = [], [], 0
        for key in keys:
            hits = self._in_use.get(key, last)
            if not last <= hits <= last + 1:
                break
            if not hits:
                added.append(key)
            elif hits > 1:
                earlier.append(key)
            last = hits
        return Turn(earlier[::-1], added[::-1])
