"""A tier below the host. Its storage may be slow, full or gone, so all its work is done on threads of its own."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from math import inf
from queue import SimpleQueue

from vllm_ascend_cache.kv_offload.layout import Key, group_of
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.host import HostBlock, HostTier
from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.storage.base import StorageBackend, Unreachable
from vllm_ascend_cache.storage.format import Damaged, StorageKey

logger = logging.getLogger("vllm.ascend_cache")

NUM_READERS = 4
_KEYS_PER_LOOKUP = 64
_SECONDS_PER_WARNING = 60


class SecondaryTier:
    """The reading side, and the tier's health. No method that the scheduler calls waits for the storage."""

    def __init__(
        self,
        name: str,
        store: StorageBackend,
        host: HostTier,
        regions: Sequence[Region],
        metrics: MetricGroup,
        timeout: float,
    ) -> None:
        self.name = name
        self.store = store
        self.host = host
        self.metrics = metrics
        self.timeout = timeout
        self.num_reads = 0
        # The breaker. It opens when the store is out of reach, and the writer closes it once the store answers.
        self.is_down = False
        # Namespaces whose reset the store has yet to confirm.
        self.pending_resets: set[bytes] = set()
        self._regions = regions
        self._busy_since: dict[int, float] = {}
        self._warned_at: dict[type, float] = {}
        # Apart, so that a lookup never waits behind a long restore.
        self._lookups = _Threads(f"kv-{name}-lookup", 1)
        self._reads = _Threads(f"kv-{name}-read", NUM_READERS)

    @property
    def is_usable(self) -> bool:
        is_stuck = min(self._busy_since.copy().values(), default=inf) < time.monotonic() - self.timeout
        return not (self.is_down or self.pending_resets or is_stuck)

    def find(self, namespace: bytes, keys: Sequence[Key]) -> "Future[set[Key]]":
        """Those of a prefix's keys, head first, that are here. It stops looking where the prefix has clearly ended."""
        found: Future[set[Key]] = Future()
        self._lookups.submit(partial(self._find, namespace, keys, found))
        return found

    def read(self, namespace: bytes, entry: HostBlock) -> None:
        """Fill an entry that the host has just added. It is skipped if nobody else pins it when its turn comes."""
        self._reads.submit(partial(self._read, namespace, entry))

    def payload(self, entry: HostBlock) -> list[memoryview]:
        return [view for region in self._regions for view in region.views(entry.slot, group_of(entry.key))]

    def close(self) -> None:
        self._lookups.stop()
        self._reads.stop()

    @contextmanager
    def counting_failure(self, action: str) -> Iterator[None]:
        """Whatever goes wrong in the storage or its client is a miss, and must not end the thread."""
        try:
            yield
        except Exception as error:
            self.metrics.add(**{"damaged_blocks" if isinstance(error, Damaged) else "errors": 1})
            if isinstance(error, Unreachable):
                self.is_down = True
                self.metrics.set(up=0)
            if (now := time.monotonic()) - self._warned_at.get(type(error), -inf) > _SECONDS_PER_WARNING:
                self._warned_at[type(error)] = now
                is_bug = not isinstance(error, Damaged | OSError)
                logger.warning("KV tier %r could not %s: %s", self.name, action, error, exc_info=is_bug)

    @contextmanager
    def _watched(self, action: str) -> Iterator[None]:
        self._busy_since[threading.get_ident()] = time.monotonic()
        with self.counting_failure(action):
            yield
        del self._busy_since[threading.get_ident()]

    def _find(self, namespace: bytes, keys: Sequence[Key], result: "Future[set[Key]]") -> None:
        if not result.set_running_or_notify_cancel():
            return
        found: set[Key] = set()
        epoch = None
        for start in range(0, len(keys), _KEYS_PER_LOOKUP):
            batch, before = keys[start : start + _KEYS_PER_LOOKUP], len(found)
            if self.is_usable:
                with self._watched("look up blocks"):
                    epoch = epoch or self.store.epoch(namespace)
                    present = self.store.contains([StorageKey(namespace, epoch, key) for key in batch])
                    found.update(key for key, is_there in zip(batch, present, strict=True) if is_there)
            if len(found) == before:
                break
        result.set_result(found)

    def _read(self, namespace: bytes, entry: HostBlock) -> None:
        success = False
        if entry.pins > 1 and self.is_usable:
            with self._watched("read a block, which will be computed again"):
                started, payload = time.perf_counter(), self.payload(entry)
                success = self.store.read_into(StorageKey(namespace, self.store.epoch(namespace), entry.key), payload)
                if success:
                    self.num_reads += 1
                    self.metrics.add(read_bytes=sum(map(len, payload)), read_seconds=time.perf_counter() - started)
        self.host.filled(entry, success)


class _Threads:
    """Daemons, unlike a `ThreadPoolExecutor`'s, so that a disk that hangs cannot keep the process from ending."""

    def __init__(self, name: str, count: int) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.submit = self._jobs.put
        for _ in range(count):
            threading.Thread(target=self._run, name=name, daemon=True).start()

    def stop(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
        self.stop()
