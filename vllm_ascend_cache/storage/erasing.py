"""Removes entries for good. First the engines are told, so that none hits or writes them again; then the bytes go.

A writer looks for that news after each write. So either it takes its entry back, or the sweep finds it.
"""

import time
from collections.abc import Iterable

from vllm_ascend_cache.storage.base import Entry, StorageBackend
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.erasures import Erasures


def reset_namespaces(storage: StorageBackend, namespaces: Iterable[bytes]) -> None:
    for namespace in namespaces:
        storage.renew_epoch(namespace, _now_or_after(reset_time_of(storage.find_epoch(namespace))))


def erase_tenants(storage: StorageBackend, tenants: Iterable[bytes]) -> None:
    times = storage.erasures().times
    storage.add_erasures(Erasures({tenant: _now_or_after(times.get(tenant, 0)) for tenant in tenants}))


class Staleness:
    """Tells, during one scan, which entries no engine can hit any more."""

    def __init__(self, storage: StorageBackend) -> None:
        self._storage = storage
        self._erasures = storage.erasures()
        # An epoch is judged after its first entry was seen, so one that a reset makes meanwhile counts as present.
        self._is_past: dict[tuple[bytes, bytes], bool] = {}

    def is_stale(self, entry: Entry) -> bool:
        if entry.header is None:
            return False
        namespace, epoch, _ = entry.header.identity
        if (namespace, epoch) not in self._is_past:
            self._is_past[namespace, epoch] = self._storage.find_epoch(namespace) != epoch
        return self._is_past[namespace, epoch] or self._erasures.covers(entry.header.tag)


def _now_or_after(last: int) -> int:
    """Another host's clock may be ahead of ours."""
    return max(round(time.time() * 1000), last + 1)
