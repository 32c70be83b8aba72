"""Which replica serves a request."""

from collections import deque
from collections.abc import Callable

# A shorter match, such as a system prompt that all share, would draw every request to one replica.
_LEAST_SHARE_OF_PROMPT = 1 / 3
_MOST_SHARES_OF_LOAD = 1.5
_RECENT_REQUESTS_PER_REPLICA = 32


class Router:
    """Replay has no clock, so a replica's load is its share of the recent requests."""

    def __init__(self, route: str, num_replicas: int) -> None:
        self._is_by_prefix = route == "prefix" and num_replicas > 1
        self._recent: deque[int] = deque()
        self._loads = [0] * num_replicas
        self._turn = 0

    def choose(self, num_blocks: int, num_held_by: Callable[[int], int]) -> int:
        """`num_held_by` gives how many of the prompt's leading blocks a replica holds."""
        replicas = range(len(self._loads))
        chosen, self._turn = self._turn, (self._turn + 1) % len(replicas)
        if not self._is_by_prefix:
            return chosen

        load_of, matches = self._loads.__getitem__, list(map(num_held_by, replicas))
        chosen = max(replicas, key=lambda replica: (matches[replica], -load_of(replica)))
        is_overloaded = load_of(chosen) > _MOST_SHARES_OF_LOAD * _RECENT_REQUESTS_PER_REPLICA
        if is_overloaded or matches[chosen] < _LEAST_SHARE_OF_PROMPT * num_blocks:
            chosen = min(replicas, key=load_of)

        self._recent.append(chosen)
        self._loads[chosen] += 1
        if len(self._recent) > _RECENT_REQUESTS_PER_REPLICA * len(replicas):
            self._loads[self._recent.popleft()] -= 1
        return chosen
