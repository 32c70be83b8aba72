"""Looks for blocks in one tier's storage, and reads them into host slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from vllm_ascend_cache.kv_offload.io.lease import Lease
from vllm_ascend_cache.kv_offload.io.link import Scope, StorageLink
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.storage.format import StorageKey

NUM_READERS = 4
_KEYS_PER_LOOKUP = 64

_Jobs = SimpleQueue[Callable[[], None] | None]


@dataclass(eq=False)
class Lookup:
    """The scheduler's thread sets both fields: `found` when it takes the completion."""

    found: set[Key] | None = None
    is_cancelled: bool = False

    def complete(self, found: set[Key]) -> None:
        self.found = found


class Readers:
    """No method waits for the storage."""

    def __init__(self, link: StorageLink) -> None:
        self._link = link
        # Lookups have their own thread, so that one never waits behind a long restore.
        self._lookups = self._start("lookup", 1)
        self._reads = self._start("read", NUM_READERS)

    def find(self, scope: Scope, keys: Sequence[Key]) -> Lookup:
        """Which of a prefix's keys, head first, are stored. It stops looking where the prefix has clearly ended."""
        lookup = Lookup()
        self._lookups.put(partial(self._find, scope, keys, lookup))
        return lookup

    def read(self, scope: Scope, lease: Lease, on_done: Callable[[bool], None]) -> None:
        """`on_done` is the completion, and is told whether the slot now holds the block."""
        self._reads.put(partial(self._read, scope, lease, on_done))

    def close(self) -> None:
        self._lookups.put(None)
        self._reads.put(None)

    def _start(self, role: str, count: int) -> _Jobs:
        jobs: _Jobs = self._link.runtime.new_queue()

        def run() -> None:
            while job := jobs.get():
                job()
            jobs.put(None)

        for _ in range(count):
            self._link.runtime.start_thread(f"kv-{self._link.name}-{role}", run)
        return jobs

    def _find(self, scope: Scope, keys: Sequence[Key], lookup: Lookup) -> None:
        link = self._link
        found: set[Key] = set()
        for start in range(0, len(keys), _KEYS_PER_LOOKUP):
            batch, num_found = keys[start : start + _KEYS_PER_LOOKUP], len(found)
            if link.health.is_usable and not lookup.is_cancelled:
                with link.health.timing("look up blocks"):
                    if epoch := self._epoch(scope):
                        present = link.storage.contains([StorageKey(scope.namespace, epoch, key) for key in batch])
                        found.update(key for key, is_there in zip(batch, present, strict=True) if is_there)
            if len(found) == num_found:
                break
        link.post(partial(lookup.complete, found))

    def _read(self, scope: Scope, lease: Lease, on_done: Callable[[bool], None]) -> None:
        link, success = self._link, False
        with lease.borrowed() as is_wanted:
            if not is_wanted:
                return
            if link.health.is_usable:
                with link.health.timing("read a block, which will be computed again"):
                    success = self._read_into(scope, lease)
        link.post(partial(on_done, success))

    def _read_into(self, scope: Scope, lease: Lease) -> bool:
        link = self._link
        started, payload, epoch = link.runtime.now(), link.payload(lease), self._epoch(scope)
        if not epoch or not link.storage.read_into(StorageKey(scope.namespace, epoch, lease.key), payload):
            return False
        link.metrics.add(read_bytes=sum(map(len, payload)), read_seconds=link.runtime.now() - started)
        return True

    def _epoch(self, scope: Scope) -> bytes | None:
        epoch = self._link.storage.find_epoch(scope.namespace)
        return epoch if epoch and scope.matches(epoch) else None
