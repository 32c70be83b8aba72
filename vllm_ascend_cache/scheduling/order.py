"""The order of unfinished prefills: the least uncached work first, with a deadline so that none starves."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

# A request lets later ones pass while the engine computes this many tokens for each one that it needs itself.
TOKENS_TO_WAIT_PER_TOKEN = 16
# A step's fixed cost, in tokens. Without it, deadlines would hardly draw nearer while the engine only decodes.
TOKENS_PER_STEP = 96
PREEMPTIONS_FOR_RIGHT_OF_WAY = 2

Item = TypeVar("Item")


class Ticket(NamedTuple):
    priority: int
    # The engine's work until the request came.
    arrived_at: int
    number: int


class Rank(NamedTuple):
    """The lowest goes first. No two requests have the same."""

    priority: int
    deadline: int
    number: int


class PrefillOrder:
    """Its time is the engine's work, in tokens. No clock has a part in it, so equal steps give an equal order."""

    def __init__(self, by_arrival: bool = False) -> None:
        self.work_done = 0
        self._patience = 0 if by_arrival else TOKENS_TO_WAIT_PER_TOKEN
        self._numbers = itertools.count()

    def count_work(self, num_tokens: int, num_steps: int = 1) -> None:
        self.work_done += num_tokens + num_steps * TOKENS_PER_STEP

    def ticket(self, priority: int) -> Ticket:
        return Ticket(priority, self.work_done, next(self._numbers))

    def rank(self, ticket: Ticket, num_uncached_tokens: int, num_preemptions: int = 0) -> Rank:
        priority, arrived_at, number = ticket
        if num_preemptions >= PREEMPTIONS_FOR_RIGHT_OF_WAY:
            return Rank(priority, -1, number)
        # A preempted request has had its turn, and its user may be in the middle of an answer.
        return Rank(priority, arrived_at + (0 if num_preemptions else self._patience * num_uncached_tokens), number)


class RankedQueue(Generic[Item]):
    """Its items by their ranks. No call visits the other items, but for a move of their pointers."""

    def __init__(self) -> None:
        self.entries: list[tuple[Rank, Item]] = []
        self._ranks: dict[Item, Rank] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._ranks

    def __iter__(self) -> Iterator[Item]:
        return map(itemgetter(1), self.entries)

    def put(self, item: Item, rank: Rank) -> None:
        """Adds the item, or moves it."""
        if self._ranks.get(item) != rank:
            self.discard(item)
            self._ranks[item] = rank
            insort(self.entries, (rank, item))

    def discard(self, item: Item) -> None:
        if (rank := self._ranks.pop(item, None)) is not None:
            del self.entries[bisect_left(self.entries, (rank,))]
