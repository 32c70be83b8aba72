"""Follows the tiers' erasures in a process that has no tiers' threads of its own, such as an API server."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.storage.erasure_sync import ErasureSync
from vllm_ascend_cache.storage.known_erasures import POLL_SECONDS, STORE, KnownErasures


class ErasureWatch:
    """It also passes erasures on between the storages, and removes the erased bytes."""

    def __init__(self, storages: Mapping[str, StorageBackend]) -> None:
        self.known = KnownErasures(storages, time.monotonic)
        self._closed = threading.Event()
        self._asked = {name: threading.Event() for name in storages}
        self._sweeps = {name: threading.Event() for name in storages}
        self._has_warned: set[str] = set()
        for name, storage in storages.items():
            sync = ErasureSync(name, storage, self.known, time.time, self._sweeps[name].set)
            for role, target in (("watch", self._watch), ("sweep", self._sweep)):
                threading.Thread(target=target, args=(name, sync), name=f"erasures-{name}-{role}", daemon=True).start()

    def wait(self, timeout: float) -> None:
        """Until each storage has been asked once."""
        deadline = time.monotonic() + timeout
        for asked in self._asked.values():
            asked.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self._closed.set()
        for sweep in self._sweeps.values():
            sweep.set()

    def _watch(self, name: str, sync: ErasureSync) -> None:
        for other, asked in self._asked.items():
            if name == STORE != other:
                asked.wait()
        while not self._closed.is_set():
            with self._forgiving(name):
                sync.read()
                sync.pass_on()
            self._asked[name].set()
            self._closed.wait(POLL_SECONDS)

    def _sweep(self, name: str, sync: ErasureSync) -> None:
        while self._sweeps[name].wait() and not self._closed.is_set():
            self._sweeps[name].clear()
            with self._forgiving(name):
                sync.sweep(self._closed.is_set)

    @contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        """Whatever goes wrong in the storage or its client must not end the thread."""
        try:
            yield
        except Exception as error:
            if name not in self._has_warned:
                self._has_warned.add(name)
                logger.warning("Could not follow the erasures in the %s tier, and will keep trying: %s", name, error)
