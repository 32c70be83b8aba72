"""Removes from one tier's storage the bytes that a reset or an erasure has put out of reach."""

from collections.abc import Callable
from queue import SimpleQueue

from vllm_ascend_cache.kv_offload.io.link import StorageLink
from vllm_ascend_cache.storage.erasure_sync import ErasureSync


class Sweeper:
    """A sweep reads every entry's header, so it has a thread of its own. `store clear --stale` does the same."""

    def __init__(self, link: StorageLink) -> None:
        self._link = link
        self._orders: SimpleQueue[bool] = link.runtime.new_queue()
        self._is_cancelled = False

    def start(self, sync: ErasureSync, on_closed: Callable[[], None]) -> None:
        self._link.runtime.start_thread(f"kv-{self._link.name}-sweep", lambda: self._run(sync, on_closed))

    def sweep(self) -> None:
        self._orders.put(True)

    def close(self) -> None:
        """A sweep that is due is still made, until `cancel`."""
        self._orders.put(False)

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, sync: ErasureSync, on_closed: Callable[[], None]) -> None:
        link, is_open = self._link, True
        while is_open:
            orders = [self._orders.get()]
            while not self._orders.empty():
                orders.append(self._orders.get())
            is_open = all(orders)
            if any(orders):
                with link.health.counting_failure("remove erased entries; run store clear --stale"):
                    sync.sweep(lambda: self._is_cancelled)
                    if usage := link.storage.maintain():
                        link.metrics.set(used_bytes=usage.num_bytes)
        on_closed()
