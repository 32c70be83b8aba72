"""Removes entries for good. First the engines are told, so that none hits or writes them again; then the bytes go.

A writer looks for that news after each write. So either it takes its entry back, or the sweep finds it.
Full storage has room for the news only after a sweep, so a sweep never depends on it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

from vllm_ascend_cache.storage.base import Entry, StorageBackend
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.erasures import Erasures


def announce(storage: StorageBackend, erasure: Erasures, namespaces: Iterable[bytes] = ()) -> None:
    """`namespaces` are those that it erases. Follow with a sweep; if none ends, the next engine to start makes one."""
    with suppress(OSError):
        storage.order_sweep()
    storage.add_erasures(erasure)
    for namespace in namespaces:
        storage.renew_epoch(namespace, erasure.reset_time(namespace))


def sweep(storage: StorageBackend, known: Erasures, is_cancelled: Callable[[], bool]) -> None:
    due = storage.due_sweep()
    staleness = Staleness(storage, known)
    for entries in storage.scan():
        if is_cancelled():
            return
        storage.remove([entry.name for entry in entries if staleness.is_stale(entry)])
    storage.end_sweep(due)


class Staleness:
    """Tells, during one scan, which entries no engine can hit any more."""

    def __init__(self, storage: StorageBackend, known: Erasures | None = None) -> None:
        """`known` are erasures that the storage may lack."""
        self._storage = storage
        self._erasures = storage.erasures().merged_with(known or Erasures())
        # An epoch is judged after its first entry was seen, so one that a reset makes meanwhile counts as present.
        self._is_past: dict[tuple[bytes, bytes], bool] = {}

    def is_stale(self, entry: Entry) -> bool:
        if entry.header is None:
            return False
        namespace, epoch, _ = entry.header.identity
        if (namespace, epoch) not in self._is_past:
            is_erased = reset_time_of(epoch) < self._erasures.reset_time(namespace)
            self._is_past[namespace, epoch] = is_erased or self._storage.find_epoch(namespace) != epoch
        return self._is_past[namespace, epoch] or self._erasures.covers(entry.header.tag)
