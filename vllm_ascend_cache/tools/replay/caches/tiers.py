"""The host tier and the disk as replay sees them: the server's rules, with copies that take no time."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_offload.scheduler.transient_states import SPACING as TRANSIENT_STATE_SPACING
from vllm_ascend_cache.tools.replay.caches.block_cache import BlockCache, Shape, num_leading
from vllm_ascend_cache.tools.replay.caches.hybrid import States


class Disk:
    """Evicts the prefix that was used longest ago, from its tail."""

    def __init__(self, capacity: int, state_fill: float) -> None:
        """A state's block takes only `state_fill` of a block here, since its padding is not written."""
        self.state_fill = state_fill
        self.sizes: OrderedDict[Hashable, float] = OrderedDict()
        self._room: float = capacity

    def write(self, keys: Iterable[Hashable]) -> None:
        """Add or refresh these. The last one stays longest."""
        for key in keys:
            size = self.state_fill if isinstance(key, tuple) else 1
            self._room += self.sizes.pop(key, 0) - size
            self.sizes[key] = size
        while self.sizes and self._room < 0:
            self._room += self.sizes.popitem(last=False)[1]


class Restored(NamedTuple):
    # In attention blocks.
    from_host: int = 0
    from_disk: int = 0
    # How far the device and the tiers have the prompt's attention blocks, with a state or without.
    num_known: int = 0


class Tiers:
    """One replica's. Each request calls `restore`, and then `store`."""

    def __init__(self, shape: Shape, policy_name: str, host_capacity: int, disk: Disk | None) -> None:
        self.host = BlockCache(RetentionPolicy[Hashable](policy_name, host_capacity), host_capacity)
        self._shape = shape
        self._disk = disk
        # Of the running request.
        self._held: set[Hashable] = set()
        self._num_on_device = self._first_to_store = 0
        self._has_moved_blocks = False

    def restore(self, keys: Sequence[int], num_tokens: int, num_on_device: int) -> Restored:
        shape, in_host = self._shape, self.host.keys.__contains__
        self._hold(filter(in_host, [*keys[:num_on_device], *shape.state(keys, num_on_device)]))
        # The last token must be computed. Only plain attention can do that in a block that it loads.
        num_before_last = (num_tokens - 1) // shape.block_size
        is_full_hit = num_on_device >= num_before_last
        self._num_on_device, self._has_moved_blocks = num_on_device, False
        self._first_to_store = num_on_device if is_full_hit else 0
        if is_full_hit:
            return Restored()
        wanted = keys[:num_before_last] if shape.num_state_blocks else keys
        # All that is restored must be in the host tier at once.
        wanted = wanted[: num_on_device + max(0, self.host.capacity - shape.num_state_blocks)]
        num_known = num_on_device + num_leading(wanted[num_on_device:], self._has)
        end = shape.longest_hit(wanted, self._has, num_on_device)
        restored = keys[num_on_device:end]
        from_host = sum(map(in_host, restored))
        if restored:
            self._hold([*restored, *shape.state(keys, end)])
            self._has_moved_blocks = True
        return Restored(from_host, len(restored) - from_host, num_known)

    def store(self, keys: Sequence[int], states: States) -> None:
        """`states` is empty for a model with attention alone."""
        shape, policy = self._shape, self.host.policy
        start = self._first_to_store
        for stop in states or [len(keys)]:
            self._hold(keys[start:stop])
            if stop > self._first_to_store:
                self._store_state(shape.state(keys, stop), states.get(stop, False))
            start = stop

        policy.release([key for key in reversed(keys) if key in self._held])
        for position in dict.fromkeys([self._num_on_device, *states]):
            for key in filter(self._held.__contains__, shape.state(keys, position)):
                policy.follow(key, keys[position - 1])
        self._held.clear()
        if self._disk and self._has_moved_blocks:
            self._write(self._disk, keys, states)

    def _has(self, key: Hashable) -> bool:
        return key in self.host.keys or (self._disk is not None and key in self._disk.sizes)

    def _hold(self, keys: Iterable[Hashable]) -> None:
        """Those that the host lacks are added while the request's own blocks leave room."""
        new = [key for key in keys if key not in self._held]
        present = [key for key in new if key in self.host.keys]
        missing = [key for key in new if key not in self.host.keys]
        self._has_moved_blocks |= bool(missing)
        taken = present + missing[: self.host.capacity - len(self._held) - len(present)]
        if taken:
            self.host.hold(taken)
            self._held.update(taken)

    def _store_state(self, state: Sequence[Hashable], is_checkpoint: bool) -> None:
        if is_checkpoint:
            self._hold(state)
            return
        new = [key for key in state if key not in self.host.keys]
        self._hold(new)
        for key in filter(self._held.__contains__, new):
            self._held.remove(key)
            self.host.policy.demote(key)

    def _write(self, disk: Disk, keys: Sequence[int], states: States) -> None:
        spacing = TRANSIENT_STATE_SPACING * self._shape.num_state_blocks * disk.state_fill
        last_written = 0
        for position, is_checkpoint in states.items():
            if is_checkpoint:
                last_written = position
            elif position - last_written >= spacing:
                last_written = position
                disk.write(self._shape.state(keys, position))
        end = len(keys)
        for position in reversed([position for position, is_checkpoint in states.items() if is_checkpoint]):
            disk.write([*keys[position:end][::-1], *self._shape.state(keys, position)])
            end = position
        disk.write(keys[:end][::-1])
