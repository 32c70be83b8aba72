"""A cache of bytes that several processes share: the disk tier's storage, usually in a directory in RAM."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3

from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.multimodal.owners import NO_OWNER, Owner
from vllm_ascend_cache.storage.disk.store import DiskStore, TooLarge
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.format import Damaged, StorageKey


class SharedCache:
    """Holds at most `budget` bytes between all its users, and evicts the least recently used. A failure is a miss."""

    def __init__(self, directory: Path, budget: int, namespace: bytes, metrics: MetricGroup) -> None:
        self._storage = DiskStore(directory, budget)
        self._namespace = namespace
        self._metrics = metrics
        self._has_warned = False
        self._is_stale = False
        # The last call of `put_later`.
        self._writing: tuple[str, threading.Thread] | None = None
        self._turn = threading.Lock()
        with self._forgiving():
            self._report()

    def get_many(self, keys: Iterable[str], owner: Owner = NO_OWNER) -> dict[str, memoryview]:
        """Those that are here. They count as just used."""
        found, identities = {}, {}
        with self._forgiving():
            identities = self._identities(keys, owner)
        if self._writing and self._writing[0] in identities:
            self.flush()
        for key, identity in identities.items():
            with self._forgiving():
                # This reads a copy, since a mapped file that someone truncates would kill the server.
                if (payload := self._storage.read(identity)) is not None:
                    found[key] = payload
        if found:
            with self._forgiving():
                self._storage.refresh([identities[key] for key in reversed(found)])
        return found

    def put_many(self, items: Mapping[str, Sequence[memoryview]], owner: Owner = NO_OWNER) -> None:
        """An item larger than the budget is skipped, and evicts nothing. The keys must tell tenants apart."""
        num_evicted = 0
        with self._forgiving():
            for key, identity in self._identities(items, owner).items():
                with self._forgiving():
                    num_evicted += self._write(identity, items[key], owner)
            self._report()
        self._metrics.add(evictions=num_evicted)

    def put_later(self, key: str, payload: Sequence[memoryview], owner: Owner = NO_OWNER) -> None:
        """As `put_many`, but waits only for the item before. A write takes a sixth as long as the processing."""
        with self._turn:
            self.flush()
            thread = threading.Thread(target=self.put_many, args=({key: payload}, owner), name="media-write")
            thread.start()
            self._writing = key, thread

    def flush(self) -> None:
        if self._writing:
            self._writing[1].join()

    def clear(self) -> None:
        """For every process with this namespace. Until that has worked, this one misses."""
        self.flush()
        self._is_stale = True
        with self._forgiving():
            self._identities(())
            self._storage.remove_retired()
            self._report()

    def _write(self, identity: StorageKey, payload: Sequence[memoryview], owner: Owner) -> int:
        """Returns how many entries made way."""
        storage = self._storage
        if owner.is_erased(storage.erasures()):
            return 0
        num_evicted = storage.write(identity, payload, owner.tag)
        # The sweep of an erasure may have passed by just before the write.
        if owner.is_erased(storage.erasures()) or storage.find_epoch(identity.namespace) != identity.epoch:
            storage.remove([identity.name])
        return num_evicted

    def _identities(self, keys: Iterable[str], owner: Owner = NO_OWNER) -> dict[str, StorageKey]:
        if self._is_stale:
            self._storage.renew_epoch(self._namespace)
            self._is_stale = False
        epoch = self._storage.epoch(self._namespace)
        if reset_time_of(epoch) < owner.reset_time:
            # That erasure was made in another tier.
            self._storage.renew_epoch(self._namespace, owner.reset_time)
            epoch = self._storage.epoch(self._namespace)
        return {
            key: StorageKey(self._namespace, epoch, blake3(key.encode(errors="surrogatepass")).digest()) for key in keys
        }

    def _report(self) -> None:
        self._metrics.set(bytes=self._storage.maintain().num_bytes)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except TooLarge:
            pass
        except (OSError, Damaged) as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The shared processor cache lost an item, and says so only this once: %s", error)
