"""What a worker tells the scheduler at once about its weights. A step's results would come too late for a lookup."""

import os
import weakref

from vllm_ascend_cache.common import shared_memory

MARK_BYTES = 16
_NUM_ADAPTERS = 4096
_SIZE = (1 + _NUM_ADAPTERS) * MARK_BYTES


class WeightVersions:
    def __init__(self, address: shared_memory.Address | None, engine: int = 0) -> None:
        """Each data-parallel engine has its own. With no address, it is shared with nobody."""
        self.address = address
        memory = (
            memoryview(shared_memory.attach(address))[engine * _SIZE :] if address else memoryview(bytearray(_SIZE))
        )
        self._counters = memory[:MARK_BYTES].cast("q")
        self._marks = memory[MARK_BYTES:]

    @classmethod
    def create(cls, num_engines: int) -> "WeightVersions":
        descriptor, address = shared_memory.create(num_engines * _SIZE)
        weight_versions = cls(address)
        weakref.finalize(weight_versions, os.close, descriptor)
        return weight_versions

    @property
    def num_weight_changes(self) -> int:
        return self._counters[0]

    @property
    def num_adapter_loads(self) -> int:
        return self._counters[1]

    def weights_change(self) -> None:
        self._counters[0] += 1

    def adapter_loaded(self, number: int, mark: bytes) -> None:
        self._cell(number)[:] = mark
        self._counters[1] += 1

    def loaded_adapter(self, number: int) -> bytes | None:
        """The mark of the files that it was last loaded from. It may be another adapter's, which matches nothing."""
        mark = bytes(self._cell(number))
        return mark if any(mark) else None

    def _cell(self, number: int) -> memoryview:
        return self._marks[(start := number % _NUM_ADAPTERS * MARK_BYTES) : start + MARK_BYTES]
