"""The host tier: which block is in which slot, and which goes next."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_events.ledger import Label, Medium
from vllm_ascend_cache.kv_offload.io.lease import Lease
from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout, group_of, hash_of, key_of
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import Tag

HOST = "host"
# These bound the time that an erasure and a reset add to a step.
_SLOTS_PER_PIECE = 16
_SLOTS_FREED_PER_STEP = 4096


@dataclass(eq=False, slots=True)
class HostBlock:
    key: Key
    slot: int
    # The tier that fills it, and that the next load is credited to.
    source: str
    is_ready: bool = False
    # Copies to and from the device, and prefetches that count on it. While there are any, the slot is not reused.
    pins: int = 1
    # Live requests whose prefix it is. The policy ranks it when the last one ends.
    users: int = 0
    # A recurrent state that no request is expected to go on from. It is evicted first.
    is_transient: bool = False
    # For a tail, which is a prompt's end inside a block: the whole block before it. No other tier gets a tail.
    tail_of: Key | None = None
    # Only if KV events are to announce it.
    label: Label | None = None
    # That of the requests that use it. They all have one salt.
    tag: Tag | None = None
    leases: dict[str, Lease] = field(default_factory=dict)

    def lease_for(self, tier: str) -> Lease:
        """It is revoked before the slot is reused."""
        if tier not in self.leases:
            self.leases[tier] = Lease(self.key, self.slot)
        return self.leases[tier]


class HostTier:
    """Bookkeeping only: it touches no block's bytes."""

    def __init__(self, layout: SlotLayout, num_slots: int, policy: RetentionPolicy[Key], events: Medium | None) -> None:
        self.num_slots = num_slots
        self._layout = layout
        self._policy = policy
        self._events = events
        self._blocks: dict[Key, HostBlock] = {}
        # Read for one request that skips the host tier. No other finds them, and they go with their last pin.
        self._private: set[HostBlock] = set()
        self._in_use: dict[Key, HostBlock] = {}
        # The lowest first, so that blocks that come together get neighbouring slots.
        self._free = list(range(num_slots))
        # By slot: the block that it was given to, until it is freed.
        self._owners: list[HostBlock | None] = [None] * num_slots
        # The blocks that `clear` has dropped, until their slots are freed. No dictionary in it is empty.
        self._cleared: list[dict[Key, HostBlock]] = []
        # Removed, while an I/O thread was in the middle of their slot.
        self._draining: list[HostBlock] = []
        self.num_pinned_slots = 0

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def num_unpinned_slots(self) -> int:
        return self.num_slots - self.num_pinned_slots - len(self._draining)

    @property
    def num_leaving_the_device(self) -> int:
        """Blocks whose copy to the host has not ended. It looks at every block."""
        return sum(not block.is_ready and block.source == HOST for block in self._blocks.values())

    def get(self, key: Key) -> HostBlock | None:
        return self._blocks.get(key)

    def holds(self, block: HostBlock) -> bool:
        """False once it is evicted, cleared or found unreadable."""
        return self._blocks.get(block.key) is block

    def keeps(self, block: HostBlock) -> bool:
        """As `holds`, for a private block too."""
        return self.holds(block) or block in self._private

    def make_room(self, count: int, displace: bool) -> int:
        """Evict until this many slots are free, and return how many of them are.

        With `displace`, live requests' blocks make way once no others are left.
        """
        while len(self._free) < count and self._cleared:
            self._free_cleared(count)
        while len(self._free) < min(count, self.num_unpinned_slots) and len(self._policy):
            for key in self._policy.evict(min(count, self.num_unpinned_slots) - len(self._free)):
                self._remove(self._blocks[key])
        if displace and len(self._free) < min(count, self.num_unpinned_slots):
            # The oldest first, since a secondary tier has had the most time to copy those.
            for block in [block for block in self._in_use.values() if not block.pins]:
                self._discard(block)
                if len(self._free) >= count:
                    break
        return min(count, len(self._free))

    def add(self, key: Key, source: str, is_private: bool = False) -> HostBlock:
        """A pinned, empty block in a slot that `make_room` has freed. Follow with `use`, and later with `filled`."""
        block = HostBlock(key, heapq.heappop(self._free), source)
        self._owners[block.slot] = block
        if is_private:
            self._private.add(block)
        else:
            self._blocks[key] = block
        self.num_pinned_slots += 1
        return block

    def filled(self, block: HostBlock, success: bool) -> None:
        if not success:
            self._private.discard(block)
            self._discard(block)
        elif self.keeps(block):
            block.is_ready = True
            if self._events and block.label:
                self._events.add(block.key, block.label)

    def pin(self, blocks: Iterable[HostBlock]) -> None:
        """Only for blocks that the tier holds, or that are pinned already. `use` keeps them from the policy."""
        for block in blocks:
            self.num_pinned_slots += not block.pins
            block.pins += 1

    def unpin(self, blocks: Iterable[HostBlock]) -> None:
        """A block that is still empty goes with its last pin, which cancels its read."""
        for block in blocks:
            block.pins -= 1
            if block.pins:
                continue
            self.num_pinned_slots -= 1
            if not self.holds(block):
                self._private.discard(block)
                self._free_slot(block)
            elif not block.is_ready:
                self._discard(block)

    def use(self, blocks: Sequence[HostBlock], is_answer: bool = False) -> None:
        """A request hit or added these, head first. Pass each once for each request."""
        blocks = list(filter(self.holds, blocks))
        for block in blocks:
            block.users += 1
            self._in_use[block.key] = block
        self._policy.use([block.key for block in blocks], is_answer=is_answer)

    def release(self, blocks: Sequence[HostBlock], priority: int, ttl: float) -> None:
        """The request that used these, head first, has ended."""
        blocks = list(filter(self.holds, blocks))
        self._policy.prioritize([block.key for block in blocks if not self._leader(block)], priority, ttl)
        for block in blocks:
            block.users -= 1
        idle = {self._in_use.pop(block.key): self._leader(block) for block in reversed(blocks) if not block.users}
        self._policy.release([block.key for block, leader in idle.items() if not leader])
        for block, leader in idle.items():
            if block.is_transient:
                self._policy.demote(block.key)
            elif leader:
                self._policy.follow(block.key, leader)

    def reclaim(self) -> None:
        """Free the slots that I/O threads have left since they were removed, and more of those that were cleared."""
        self._free_cleared(_SLOTS_FREED_PER_STEP)
        draining, self._draining = self._draining, []
        for block in draining:
            self._free_slot(block)

    def clear(self) -> None:
        """Transfers in flight keep their slots until they end, and then come to nothing. It makes no events."""
        self._policy.clear()
        self._cleared += [self._blocks] if self._blocks else []
        self._blocks, self._in_use = {}, {}
        self._free_cleared(_SLOTS_FREED_PER_STEP)

    def erase(self, erasures: Erasures) -> Iterator[None]:
        """Yields after each small piece of the work. The tier may be used in between."""
        for slot, block in enumerate(self._owners):
            if block and erasures.covers(block.tag):
                self._discard(block)
                yield
            elif not slot % _SLOTS_PER_PIECE:
                yield

    def _free_cleared(self, count: int) -> None:
        while count and self._cleared:
            _, block = self._cleared[-1].popitem()
            count -= 1
            if not self._cleared[-1]:
                self._cleared.pop()
            # One that was pinned goes with its last pin.
            if self._owners[block.slot] is block and not block.pins:
                self._free_slot(block)

    def _leader(self, block: HostBlock) -> Key | None:
        """The attention block whose rank a state or a tail shares."""
        if block.tail_of is None and group_of(block.key) in self._layout.state_groups:
            return key_of(hash_of(block.key), self._layout.attention_groups[0])
        return block.tail_of

    def _discard(self, block: HostBlock) -> None:
        if self.holds(block):
            self._policy.discard((block.key,))
            self._remove(block)

    def _remove(self, block: HostBlock) -> None:
        del self._blocks[block.key]
        self._in_use.pop(block.key, None)
        if self._events:
            self._events.remove(block.key)
        if not block.pins:
            self._free_slot(block)

    def _free_slot(self, block: HostBlock) -> None:
        self._owners[block.slot] = None
        revoked = [lease.revoke() for lease in block.leases.values()]
        if all(revoked):
            heapq.heappush(self._free, block.slot)
        else:
            self._draining.append(block)
