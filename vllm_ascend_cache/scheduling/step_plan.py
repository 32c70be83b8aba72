"""Shares out one step's tokens and time among the prefills."""

from math import inf
from typing import Generic, TypeVar

from vllm_ascend_cache.scheduling.step_costs import Prices, Work

# A shorter chunk is hardly worth the read of its context.
SHORTEST_CHUNK = 32
# The chunks that we cut end at a multiple of this, so that none leaves a sliver before the end of a block.
_CHUNK_UNIT = 16
# Where decoding takes nearly all of the bound, or more, prefills still get this much of the time that it takes.
_LEAST_SHARE_OF_DECODE_TIME = 0.25

Key = TypeVar("Key")


class StepPlan(Generic[Key]):
    """vLLM serves running prefills before waiting ones, whatever their ranks.

    So each first has its share set aside, with `reserve`, in the order of the ranks. Later, in vLLM's order, each is
    `offer`ed that share and whatever is nobody's, and `take`s some of it. The first always gets a chunk.
    """

    def __init__(self, num_tokens: int) -> None:
        self.first: Key | None = None
        # Each one's tokens and seconds, in the order of the ranks.
        self.shares: dict[Key, tuple[int, float]] = {}
        self._num_tokens = max(1, num_tokens)
        self._seconds = inf
        self._prices: Prices | None = None

    def limit_time(self, seconds: float, prices: Prices, decodes: Work) -> None:
        """For the whole step. Call before any share is reserved."""
        decode_seconds = prices.of(decodes)
        self._prices = prices
        self._seconds = max(seconds - decode_seconds, _LEAST_SHARE_OF_DECODE_TIME * decode_seconds)

    def reserve(self, key: Key, start: int, num_wanted: int) -> bool:
        """Whether it gets all that it wants. If not, nothing is left for others."""
        if num_tokens := self.offer(key, start, num_wanted):
            self.take(key, start, num_tokens)
        return num_tokens == num_wanted

    def offer(self, key: Key, start: int, num_wanted: int) -> int:
        """The longest chunk that it may have. It gives its share back, until it calls `take`."""
        if self.first is None:
            self.first = key
        if key in self.shares:
            num_tokens, seconds = self.shares[key]
            self.shares[key] = 0, 0.0
            self._num_tokens += num_tokens
            self._seconds += seconds
        most = min(num_wanted, self._num_tokens)
        # The half token keeps a rounding error from shortening a share that has just been given back.
        in_time = self._prices.num_tokens_within(self._seconds, start) + 0.5 if self._prices else inf
        if key is self.first:
            return max(1, int(min(most, max(in_time, SHORTEST_CHUNK))))
        most = int(min(most, in_time))
        return most if most >= min(num_wanted, SHORTEST_CHUNK) else 0

    def take(self, key: Key, start: int, num_tokens: int) -> None:
        seconds = self._prices.of_chunk(start, num_tokens) if self._prices else 0.0
        self.shares[key] = num_tokens, seconds
        self._num_tokens -= num_tokens
        self._seconds -= seconds


def shortened(start: int, most: int, state_block_size: int | None, must_advance: bool) -> int:
    """The length of a chunk from `start` that has to stop short of where vLLM would end it.

    A hybrid model caches a block with the state of the last chunk in it. So a chunk that passes the end of a block must
    begin and end at the ends of blocks. Only one that has to advance ends inside a block.
    """
    end = start + most
    if state_block_size:
        block_end = start - start % state_block_size + state_block_size
        if end >= block_end:
            return (block_end if start % state_block_size else end - end % state_block_size) - start
        if not must_advance:
            return 0
    rounded = end - end % _CHUNK_UNIT
    return (rounded if rounded > start else end) - start
