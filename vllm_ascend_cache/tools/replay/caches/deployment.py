"""Runs a trace through a whole set-up: a router, each replica's device and host tier, and the disk that they share."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.tools.replay.caches.block_cache import Shape, num_leading
from vllm_ascend_cache.tools.replay.caches.dense import DensePool, replay
from vllm_ascend_cache.tools.replay.caches.hybrid import HybridPool, States
from vllm_ascend_cache.tools.replay.caches.tiers import Disk, Restored, Tiers
from vllm_ascend_cache.tools.replay.reader import Trace

# A shorter match, such as a system prompt that all share, would draw every request to one replica.
_LEAST_SHARE_OF_PROMPT = 1 / 3
_MOST_SHARES_OF_LOAD = 1.5
_RECENT_REQUESTS_PER_REPLICA = 32


class Deployment(NamedTuple):
    """Capacities are in the blocks of `shape`. A disk needs a host tier, through which its blocks pass."""

    shape: Shape
    device_blocks: int
    host_blocks: int = 0
    disk_blocks: int = 0
    num_replicas: int = 1
    route: str = "round-robin"
    # For a hybrid model: the tokens of a prefill chunk, and the share of its blocks that a state fills.
    chunk_size: int = 2048
    state_fill: float = 1


class Hit(NamedTuple):
    """One request's, in tokens."""

    device: int
    host: int
    disk: int


def replay_deployment(trace: Trace, deployment: Deployment, policy_name: str) -> Iterator[Hit]:
    disk = Disk(deployment.disk_blocks, deployment.state_fill) if deployment.disk_blocks else None
    replicas = [_Replica(deployment, policy_name, disk) for _ in range(deployment.num_replicas)]
    router = Router(deployment.route, len(replicas))

    def num_held(keys: Sequence[int], index: int) -> int:
        return num_leading(keys, replicas[index].holds)

    for keys, length in zip(_prompts(trace, deployment.shape), trace.input_lengths, strict=True):
        yield replicas[router.choose(len(keys), partial(num_held, keys))].serve(keys, length)


def replay_optimal(trace: Trace, deployment: Deployment) -> Iterator[int]:
    """The tokens that each request hits in one pool with all the room, which knows the future.

    A hybrid model is given a state at every block for nothing. So no policy and no route can reach more.
    """
    capacity = deployment.num_replicas * (deployment.device_blocks + deployment.host_blocks) + deployment.disk_blocks
    prompts = list(_prompts(trace, deployment.shape))
    return (num_blocks * deployment.shape.block_size for num_blocks in replay(prompts, "optimal", capacity))


def _prompts(trace: Trace, shape: Shape) -> Iterator[Sequence[int]]:
    """In the model's blocks, each named after the trace's block that holds its last token."""
    size = shape.block_size
    for prompt in trace.prompts:
        if size == trace.block_size:
            yield prompt
        else:
            ends = range(size, len(prompt) * trace.block_size + 1, size)
            yield [hash((prompt[(end - 1) // trace.block_size], end)) for end in ends]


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


class _Replica:
    def __init__(self, deployment: Deployment, policy_name: str, disk: Disk | None) -> None:
        self._shape = shape = deployment.shape
        capacity = deployment.device_blocks
        policy: RetentionPolicy[Hashable] = RetentionPolicy(policy_name, max(1, capacity))
        self._pool = (
            HybridPool(shape, policy, capacity, deployment.chunk_size)
            if shape.num_state_blocks
            else DensePool(policy, capacity)
        )
        self._tiers = Tiers(shape, policy_name, deployment.host_blocks, disk) if deployment.host_blocks else None

    def holds(self, key: Hashable) -> bool:
        """The disk is the same for every replica, and so says nothing to a router."""
        return key in self._pool.keys or (self._tiers is not None and key in self._tiers.host.keys)

    def serve(self, keys: Sequence[int], num_tokens: int) -> Hit:
        pool, size = self._pool, self._shape.block_size
        # A state cannot go back by a token, so the block with the prompt's last one is computed.
        usable = keys[: max(0, num_tokens - 1) // size] if self._shape.num_state_blocks else keys
        on_device = self._shape.longest_hit(usable, pool.keys.__contains__)
        restored = self._tiers.restore(keys, num_tokens, on_device) if self._tiers else Restored()
        states: States = {}
        if isinstance(pool, HybridPool):
            states = pool.run(keys, num_tokens, on_device + restored.from_host + restored.from_disk, restored.num_known)
        else:
            pool.run(keys)
        if self._tiers:
            self._tiers.store(keys, states)
        return Hit(on_device * size, restored.from_host * size, restored.from_disk * size)
