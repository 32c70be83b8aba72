"""What replay's device pools and host tiers share: a bounded set of blocks, and the search for a prefix in one."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar


class Evicting(Protocol):
    """The part of `RetentionPolicy` that plain attention needs."""

    def use(self, keys: Sequence[Hashable]) -> None: ...

    def release(self, keys: Sequence[Hashable]) -> None: ...

    def evict(self, count: int) -> Sequence[Hashable]: ...


Policy = TypeVar("Policy", bound=Evicting)


class BlockCache(Generic[Policy]):
    def __init__(self, policy: Policy, capacity: int) -> None:
        self.policy = policy
        self.capacity = capacity
        self.keys: set[Hashable] = set()

    def hold(self, keys: Sequence[Hashable]) -> None:
        """Add those that are missing. All stay until the policy is told that they are idle, so they must fit."""
        self.policy.use(list(filter(self.keys.__contains__, keys)))
        missing = list(itertools.filterfalse(self.keys.__contains__, keys))
        self.make_room(len(missing))
        self.keys.update(missing)
        self.policy.use(missing)

    def make_room(self, num_blocks: int) -> None:
        self.keys.difference_update(self.policy.evict(len(self.keys) + num_blocks - self.capacity))


class Shape(NamedTuple):
    # The tokens of an attention block, and the blocks of one recurrent state. Only a hybrid model has any.
    block_size: int
    num_state_blocks: int = 0

    def state(self, keys: Sequence[int], position: int) -> list[Hashable]:
        """The keys of the state after that many blocks."""
        return [(keys[position - 1], part) for part in range(self.num_state_blocks)] if position else []

    def longest_hit(self, keys: Sequence[int], has: Callable[[Hashable], bool], start: int = 0) -> int:
        """The furthest position that a request at `start` can reach. With states, a hit must end at one."""
        position = start + num_leading(keys[start:], has)
        while position > start and not all(map(has, self.state(keys, position))):
            position -= 1
        return position


def num_leading(keys: Sequence[int], has: Callable[[Hashable], bool]) -> int:
    return len(list(itertools.takewhile(has, keys)))
