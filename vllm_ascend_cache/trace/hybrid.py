"""Runs a trace through a hybrid model's pool, where recurrent states take blocks and a hit must end at one."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.eviction.checkpoints import CheckpointRule, end_of_chunk
from vllm_ascend_cache.trace.reader import Trace
from vllm_ascend_cache.trace.replay import replay


class HybridShape(NamedTuple):
    # The tokens of an attention block, and the blocks of one state.
    block_size: int
    num_state_blocks: int


def replay_hybrid(trace: Trace, shape: HybridShape, policy_name: str, capacity: int, chunk_size: int) -> Iterator[int]:
    """Yield how many tokens each prompt hits. `capacity` is in the model's blocks, and `chunk_size` in tokens.

    "optimal" is given a state at every block for nothing, so it stays above what any policy could reach.
    """
    prompts = [_in_blocks_of(shape.block_size, prompt, trace.block_size) for prompt in trace.prompts]
    # A running request also holds its partly filled block, its state, and the state that it goes on from.
    longest = capacity - 1 - 2 * shape.num_state_blocks
    if longest < 1:
        yield from itertools.repeat(0, len(prompts))
    elif policy_name == "optimal":
        yield from (num_blocks * shape.block_size for num_blocks in replay(prompts, policy_name, capacity))
    else:
        pool = _Pool(shape, RetentionPolicy(policy_name, capacity), capacity, chunk_size)
        for prompt, length in zip(prompts, trace.input_lengths, strict=True):
            keys = prompt[:longest]
            yield pool.serve(keys, min(length, (len(keys) + 1) * shape.block_size - 1)) * shape.block_size


def _in_blocks_of(block_size: int, prompt: Sequence[int], trace_block_size: int) -> list[int]:
    """A block is named after the trace's block that holds its last token."""
    ends = range(block_size, len(prompt) * trace_block_size + 1, block_size)
    return [hash((prompt[(end - 1) // trace_block_size], end)) for end in ends]


class _Pool:
    """Makes the calls to the rule and to the policy that the server makes for one request, chunk by chunk."""

    def __init__(self, shape: HybridShape, policy: RetentionPolicy[Hashable], capacity: int, chunk_size: int) -> None:
        self._rule = CheckpointRule(shape.block_size)
        self._num_state_blocks = shape.num_state_blocks
        self._policy = policy
        self._capacity = capacity
        self._chunk_size = max(1, chunk_size // shape.block_size) * shape.block_size
        self._cached: set[Hashable] = set()

    def serve(self, keys: list[int], num_tokens: int) -> int:
        """Returns the number of blocks hit."""
        policy, cached, size = self._policy, self._cached, self._rule.block_size
        num_hit = len(list(itertools.takewhile(cached.__contains__, keys[: max(0, num_tokens - 1) // size])))
        while num_hit and not cached.issuperset(self._state(keys, num_hit)):
            num_hit -= 1
        num_known = len(list(itertools.takewhile(policy.has_seen, keys)))
        checkpoints = self._rule.checkpoints(num_tokens, num_hit, num_known)
        policy.use([*keys[:num_hit], *self._state(keys, num_hit)])

        position = num_hit
        while position < len(keys):
            end = min(position * size + self._chunk_size, len(keys) * size)
            stop = end_of_chunk(checkpoints, size, position * size, end) // size
            self._compute([*keys[position:stop], *self._state(keys, stop)])
            self._free_state(keys, position, checkpoints)
            position = stop
        if num_tokens > position * size:
            self._make_room(1 + self._num_state_blocks)
        policy.release(keys[::-1])
        self._free_state(keys, position, checkpoints)
        return num_hit

    def _state(self, keys: list[int], position: int) -> list[Hashable]:
        return [(keys[position - 1], part) for part in range(self._num_state_blocks)] if position else []

    def _compute(self, keys: list[Hashable]) -> None:
        self._policy.use(list(filter(self._cached.__contains__, keys)))
        missing = list(itertools.filterfalse(self._cached.__contains__, keys))
        self._make_room(len(missing))
        self._cached.update(missing)
        self._policy.use(missing)

    def _make_room(self, num_blocks: int) -> None:
        self._cached.difference_update(self._policy.evict(len(self._cached) + num_blocks - self._capacity))

    def _free_state(self, keys: list[int], position: int, checkpoints: frozenset[int]) -> None:
        for key in self._state(keys, position):
            if position in checkpoints:
                self._policy.follow(key, keys[position - 1])
            else:
                self._policy.demote(key)
