"""One rank's share of the host tier's memory."""

import os
import weakref

import numpy as np

from vllm_ascend_cache.common import host_memory, shared_memory
from vllm_ascend_cache.kv_offload.layout import SlotLayout

_STEP = 1 << 30


class Region:
    """A worker makes it and copies to and from the device. The scheduler's process maps it for the lower tiers."""

    def __init__(self, layout: SlotLayout, address: shared_memory.Address, populate: bool = True) -> None:
        self.layout = layout
        self.address = address
        self.buffer = memoryview(shared_memory.attach(address, populate))
        self._pointer = np.frombuffer(self.buffer, np.uint8).ctypes.data
        self.num_slots = len(self.buffer) // layout.slot_bytes

    @classmethod
    def create(cls, layout: SlotLayout, num_slots: int) -> "Region":
        """Commits every page now, a step at a time, since other ranks and engines may be doing the same."""
        size = num_slots * layout.slot_bytes
        descriptor, address = shared_memory.create(size)
        try:
            for start in range(0, size, _STEP):
                host_memory.require(size - start, "The rest of this rank's host KV tier (--kv-offloading-size)")
                os.posix_fallocate(descriptor, start, min(_STEP, size - start))
            region = cls(layout, address)
        except BaseException:
            os.close(descriptor)
            raise
        weakref.finalize(region, os.close, descriptor)
        return region

    def pointer(self, slot: int, offset: int) -> int:
        """The address of a slot's byte. Its neighbours follow it as far as the end of the lane."""
        return self._pointer + self._position(slot, offset)

    def views(self, slot: int, group: int) -> list[memoryview]:
        """The bytes of a block of `group`, in order."""
        size, lane = self.layout.group_bytes[group], self.layout.lane_bytes
        return [
            self.buffer[(start := self._position(slot, offset)) : start + min(lane, size - offset)]
            for offset in range(0, size, lane)
        ]

    def _position(self, slot: int, offset: int) -> int:
        lane, within = divmod(offset, self.layout.lane_bytes)
        return (lane * self.num_slots + slot) * self.layout.lane_bytes + within
