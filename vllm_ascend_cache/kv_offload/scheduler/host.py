"""The host tier: which block is in which slot, and which goes next."""

import heapq
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout, group_of, hash_of, key_of

HOST = "host"


@dataclass(eq=False, slots=True)
class HostBlock:
    key: Key
    slot: int
    # The tier that the next load is credited to.
    source: str
    is_ready: bool = False
    # Transfers, and restores that count on it. While there are any, the slot is not reused.
    pins: int = 1
    # Live requests whose prefix it is. The policy ranks it when the last one ends.
    users: int = 0


class HostTier:
    """Bookkeeping only: it touches no block's bytes. Any thread may call it."""

    def __init__(self, layout: SlotLayout, num_slots: int, policy: RetentionPolicy[Key]) -> None:
        self.num_slots = num_slots
        # Counts the times that it was cleared.
        self.generation = 0
        # Hold it around calls that must see the same state.
        self.lock = threading.RLock()
        self._layout = layout
        self._policy = policy
        self._entries: dict[Key, HostBlock] = {}
        self._in_use: dict[Key, HostBlock] = {}
        # The lowest first, so that blocks that come together get neighbouring slots.
        self._free = list(range(num_slots))
        self._num_pinned = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def num_unpinned_slots(self) -> int:
        return self.num_slots - self._num_pinned

    def get(self, key: Key) -> HostBlock | None:
        return self._entries.get(key)

    def holds(self, entry: HostBlock) -> bool:
        """False once it is evicted, cleared or found unreadable."""
        return self._entries.get(entry.key) is entry

    def add(self, sources: dict[Key, str], displace: bool) -> list[HostBlock]:
        """Pinned, empty entries for as many of these new keys as there is room for. Pass each to `filled`.

        With `displace`, live requests' blocks make way once no others are left. Follow with `use`.
        """
        with self.lock:
            self._make_room(min(len(sources), self.num_unpinned_slots), displace)
            entries = [
                HostBlock(key, heapq.heappop(self._free), sources[key]) for key in list(sources)[: len(self._free)]
            ]
            self._entries.update((entry.key, entry) for entry in entries)
            self._num_pinned += len(entries)
            return entries

    def filled(self, entry: HostBlock, success: bool) -> None:
        with self.lock:
            if success:
                entry.is_ready = True
            else:
                self._discard(entry)
            self.unpin((entry,))

    def pin(self, entries: Iterable[HostBlock]) -> None:
        """Only for entries that `get` returned under the same hold of the lock, or that are pinned already."""
        with self.lock:
            for entry in entries:
                self._num_pinned += not entry.pins
                entry.pins += 1

    def pin_if_ready(self, key: Key, generation: int) -> HostBlock | None:
        with self.lock:
            entry = self._entries.get(key)
            if entry is None or not entry.is_ready or generation != self.generation:
                return None
            self.pin((entry,))
            return entry

    def unpin(self, entries: Iterable[HostBlock]) -> None:
        with self.lock:
            for entry in entries:
                entry.pins -= 1
                if not entry.pins:
                    self._num_pinned -= 1
                    if not self.holds(entry):
                        heapq.heappush(self._free, entry.slot)

    def use(self, entries: Sequence[HostBlock]) -> None:
        """A request hit or added these, head first. Pass each once for each request."""
        with self.lock:
            entries = list(filter(self.holds, entries))
            for entry in entries:
                entry.users += 1
                self._in_use[entry.key] = entry
            self._policy.use([entry.key for entry in entries])

    def release(self, entries: Sequence[HostBlock], priority: int, ttl: float) -> None:
        """The request that used these, head first, has ended."""
        with self.lock:
            entries = list(filter(self.holds, entries))
            self._policy.prioritize([entry.key for entry in entries if not self._is_state(entry.key)], priority, ttl)
            for entry in entries:
                entry.users -= 1
            idle = [self._in_use.pop(entry.key).key for entry in reversed(entries) if not entry.users]
            self._policy.release([key for key in idle if not self._is_state(key)])
            for key in filter(self._is_state, idle):
                self._policy.follow(key, key_of(hash_of(key), self._layout.attention_groups[0]))

    def clear(self) -> None:
        """Transfers in flight keep their slots until they end, and then come to nothing."""
        with self.lock:
            self.generation += 1
            self._policy.clear()
            for entry in list(self._entries.values()):
                self._remove(entry)

    def _is_state(self, key: Key) -> bool:
        return group_of(key) in self._layout.state_groups

    def _make_room(self, count: int, displace: bool) -> None:
        while len(self._free) < count and len(self._policy):
            for key in self._policy.evict(count - len(self._free)):
                self._remove(self._entries[key])
        if displace and len(self._free) < count:
            # The oldest first, since a lower tier has had the most time to copy those.
            for entry in [entry for entry in self._in_use.values() if not entry.pins][: count - len(self._free)]:
                self._discard(entry)

    def _discard(self, entry: HostBlock) -> None:
        if self.holds(entry):
            self._policy.discard((entry.key,))
            self._remove(entry)

    def _remove(self, entry: HostBlock) -> None:
        del self._entries[entry.key]
        self._in_use.pop(entry.key, None)
        if not entry.pins:
            heapq.heappush(self._free, entry.slot)
