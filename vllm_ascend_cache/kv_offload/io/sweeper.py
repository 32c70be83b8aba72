"""Removes from one tier's storage the bytes that a reset or an erasure has put out of reach."""

from queue import SimpleQueue

from vllm_ascend_cache.kv_offload.io.link import StorageLink
from vllm_ascend_cache.storage.erasing import Staleness


class Sweeper:
    """A sweep reads every entry's header, so it has a thread of its own. `store clear --stale` does the same."""

    def __init__(self, link: StorageLink) -> None:
        self._link = link
        self._orders: SimpleQueue[None] = link.runtime.new_queue()
        self._is_closed = False
        link.runtime.start_thread(f"kv-{link.name}-sweep", self._run)

    def sweep(self) -> None:
        self._orders.put(None)

    def close(self) -> None:
        self._is_closed = True
        self._orders.put(None)

    def _run(self) -> None:
        while True:
            self._orders.get()
            if self._is_closed:
                return
            if self._orders.empty():
                with self._link.health.counting_failure("remove erased entries; run store clear --stale"):
                    self._sweep()

    def _sweep(self) -> None:
        storage = self._link.storage
        staleness = Staleness(storage)
        for entries in storage.scan():
            if self._is_closed:
                return
            storage.remove([entry.name for entry in entries if staleness.is_stale(entry)])
        if usage := storage.maintain():
            self._link.metrics.set(used_bytes=usage.num_bytes)
