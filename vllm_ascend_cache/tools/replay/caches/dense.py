"""Runs a trace through a cache of a given size, one request at a time."""

import heapq
import itertools
from collections import deque
from collections.abc import Hashable, Iterator, Sequence

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.tools.replay.caches.block_cache import BlockCache, Evicting, num_leading

Prompts = Sequence[Sequence[int]]


def replay(prompts: Prompts, policy_name: str, capacity: int) -> Iterator[int]:
    """Yield how many blocks each prompt hits, under a policy that serves or under "optimal".

    As in vLLM, a hit ends at the first missing block, and a request's blocks cannot be
    evicted while it runs. Of a prompt that is longer than the cache, only the head is kept.
    """
    policy: Evicting = _Clairvoyant(prompts) if policy_name == "optimal" else RetentionPolicy(policy_name, capacity)
    pool = DensePool(policy, capacity)
    for prompt in prompts:
        yield num_leading(prompt, pool.keys.__contains__)
        pool.run(prompt)


class DensePool(BlockCache[Evicting]):
    """The device's blocks, for a model with attention alone."""

    def run(self, prompt: Sequence[int]) -> None:
        keys = list(prompt[: self.capacity])
        self.hold(keys)
        self.policy.release(keys[::-1])


class _Clairvoyant:
    """Belady's rule: evict what is needed last. It must see one `release` for each of `prompts`, in order."""

    def __init__(self, prompts: Prompts) -> None:
        self._now = 0
        # For each prompt, head first: which later request needs its blocks next, and how many of them in a row.
        self._next_needs: list[list[tuple[int, int]]] = []
        next_need: dict[int, int] = {}
        for index in reversed(range(len(prompts))):
            needs = map(next_need.get, prompts[index], itertools.repeat(len(prompts)))
            self._next_needs.append([(need, len(list(same))) for need, same in itertools.groupby(needs)])
            next_need.update(dict.fromkeys(prompts[index], index))
        self._next_needs.reverse()
        # The keys that wait for one request are all in its prompt, and they arrive tail first.
        self._waiting_for: dict[int, deque[Hashable]] = {}
        self._latest_first: list[int] = []

    def use(self, keys: Sequence[Hashable]) -> None:
        self._waiting_for.pop(self._now, None)

    def release(self, keys: Sequence[Hashable]) -> None:
        head_first = reversed(keys)
        for need, count in self._next_needs[self._now]:
            if need not in self._waiting_for:
                self._waiting_for[need] = deque()
                heapq.heappush(self._latest_first, -need)
            self._waiting_for[need].extend(reversed(list(itertools.islice(head_first, count))))
        self._now += 1

    def evict(self, count: int) -> list[Hashable]:
        victims: list[Hashable] = []
        while len(victims) < count:
            if waiting := self._waiting_for[-self._latest_first[0]]:
                victims.append(waiting.popleft())
            else:
                del self._waiting_for[-heapq.heappop(self._latest_first)]
        return victims
