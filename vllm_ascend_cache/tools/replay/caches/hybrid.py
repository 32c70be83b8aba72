"""A hybrid model's pool, where recurrent states take blocks and a hit must end at one."""

from collections.abc import Hashable, Sequence

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.eviction.checkpoints import CheckpointRule, end_of_chunk
from vllm_ascend_cache.tools.replay.caches.block_cache import BlockCache, Shape, num_leading

# The positions at which a request has a state, in order, and whether each is a checkpoint.
States = dict[int, bool]


class HybridPool(BlockCache[RetentionPolicy[Hashable]]):
    """Makes the calls to the rule and to the policy that the server makes for one request, chunk by chunk."""

    def __init__(self, shape: Shape, policy: RetentionPolicy[Hashable], capacity: int, chunk_size: int) -> None:
        super().__init__(policy, capacity)
        self._shape = shape
        self._rule = CheckpointRule(shape.block_size)
        self._chunk_size = max(1, chunk_size // shape.block_size) * shape.block_size
        # A running request also holds its partly filled block, its state, and the state that it goes on from.
        self._longest = capacity - 1 - 2 * shape.num_state_blocks

    def run(self, keys: Sequence[int], num_tokens: int, num_hit: int, num_known_to_tiers: int) -> States:
        """`num_hit` includes the blocks that the tiers have restored. Of too long a prompt, only the head is kept."""
        num_known = max(num_known_to_tiers, num_leading(keys, self.policy.has_seen))
        states = self._place_states(len(keys), num_tokens, num_hit, num_known)
        if len(keys) <= self._longest:
            self._prefill(keys, num_tokens, states)
        elif (longest := self._longest) > 0:
            num_tokens = (longest + 1) * self._shape.block_size - 1
            head_states = self._place_states(longest, num_tokens, min(num_hit, longest), num_known)
            self._prefill(keys[:longest], num_tokens, head_states)
        return states

    def _place_states(self, num_blocks: int, num_tokens: int, num_hit: int, num_known: int) -> States:
        size = self._shape.block_size
        checkpoints = self._rule.checkpoints(num_tokens, num_hit, num_known)
        positions = [num_hit]
        while positions[-1] < num_blocks:
            start = positions[-1] * size
            end = min(start + self._chunk_size, num_blocks * size)
            positions.append(end_of_chunk(checkpoints, size, start, end) // size)
        return {position: position in checkpoints for position in positions}

    def _prefill(self, keys: Sequence[int], num_tokens: int, states: States) -> None:
        position = 0
        for stop in states:
            state = self._shape.state(keys, stop)
            self.hold([*keys[position:stop], *filter(self.keys.__contains__, state)])
            # The policy hears of a new state only when it is freed.
            self.make_room(len(set(state) - self.keys))
            self.keys.update(state)
            self._free_state(keys, position, states)
            position = stop
        if num_tokens > position * self._shape.block_size:
            self.make_room(1 + self._shape.num_state_blocks)
        self.policy.release(keys[::-1])
        self._free_state(keys, position, states)

    def _free_state(self, keys: Sequence[int], position: int, states: States) -> None:
        for key in self._shape.state(keys, position):
            if states[position]:
                self.policy.follow(key, keys[position - 1])
            else:
                self.policy.demote(key)
