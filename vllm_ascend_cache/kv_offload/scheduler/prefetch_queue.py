"""Decides which prefetches may pin host slots."""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Protocol

from vllm_ascend_cache.kv_offload.scheduler.host import HostBlock, HostTier

# A request's place in the scheduler's order. The lowest goes first.
QueueOrder = tuple[int, ...]


class Holder(Protocol):
    order: QueueOrder

    def give_way(self) -> None:
        """Let go of the pins, if they only wait for the request's admission."""


class PrefetchQueue:
    """Prefetches take their pins in the scheduler's order, and nobody overtakes.

    Together they pin at most half of the host tier, so that stores go on. A longer one has it to itself.
    """

    def __init__(self, host: HostTier) -> None:
        self._host = host
        self._budget = host.num_slots // 2
        self._waiting: list[Holder] = []
        self._holders: dict[Holder, Sequence[HostBlock]] = {}
        # Two prefetches may pin one block.
        self._pins: Counter[HostBlock] = Counter()

    @property
    def num_pinned(self) -> int:
        return len(self._pins)

    def join(self, holder: Holder) -> None:
        insort(self._waiting, holder, key=attrgetter("order"))

    def leave(self, holder: Holder) -> None:
        self._waiting.remove(holder)

    def reorder(self, holder: Holder, order: QueueOrder) -> None:
        if holder.order != order:
            holder.order = order
            self._waiting.sort(key=attrgetter("order"))

    def is_head(self, holder: Holder) -> bool:
        return self._waiting[0] is holder

    def allows(self, present: Collection[HostBlock], num_missing: int) -> bool:
        num_new = num_missing + sum(block not in self._pins for block in present)
        return not self._pins or not num_new or len(self._pins) + num_new <= self._budget

    def clear_the_way_for(self, head: Holder) -> None:
        """Or a request would wait for one that the scheduler admits after it, and under priorities perhaps never."""
        for holder in [holder for holder in self._holders if holder.order > head.order]:
            holder.give_way()

    def hold(self, holder: Holder, blocks: Sequence[HostBlock]) -> None:
        """Takes over one pin on each block."""
        self._holders[holder] = blocks
        self._pins.update(blocks)

    def release(self, holder: Holder) -> None:
        blocks = self._holders.pop(holder, ())
        for block in blocks:
            self._pins[block] -= 1
            if not self._pins[block]:
                del self._pins[block]
        self._host.unpin(blocks)
