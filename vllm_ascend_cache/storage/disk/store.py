"""A directory of entries under one budget, for any number of engines."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from vllm_ascend_cache.storage.base import Entry, StorageBackend, Usage
from vllm_ascend_cache.storage.disk.blobs import BlobFiles
from vllm_ascend_cache.storage.disk.file_io import READ_BYTES, fill
from vllm_ascend_cache.storage.disk.files import EntryFiles, headers, on_disk, stats
from vllm_ascend_cache.storage.disk.index import transaction
from vllm_ascend_cache.storage.disk.upkeep import Upkeep
from vllm_ascend_cache.storage.format import (
    HEADER_BYTES,
    VERSION,
    Damaged,
    StorageKey,
    header_for,
    parse,
    parse_if_whole,
    verify,
    verify_is,
)
from vllm_ascend_cache.storage.tags import Tag

SUBDIRECTORY = f"vllm-ascend-cache-v{VERSION}"


class TooLarge(OSError):
    pass


class DiskStore(StorageBackend):
    """It lies in `directory`'s own subdirectory, and touches nothing else there."""

    def __init__(self, directory: Path, budget: int | None = None, priority_share: float = 0.5) -> None:
        self.root = directory.absolute() / SUBDIRECTORY
        self._blob_files = BlobFiles(self.root)
        super().__init__(self._blob_files)
        self._budget = budget
        self._priority_share = priority_share
        self._files = EntryFiles(self.root / "blocks")
        self._upkeep = Upkeep(self.root, self._files, budget)

    def create(self) -> None:
        self._blob_files.create()

    def renew_epoch(self, namespace: bytes, reset_time: int = 0) -> None:
        """The namespace's entries are also the first to be evicted."""
        before = self.find_epoch(namespace)
        super().renew_epoch(namespace, reset_time)
        if self.find_epoch(namespace) != before:
            with suppress(OSError), transaction(self.root) as index:
                index.demote(namespace)

    def maintain(self) -> Usage:
        self.create()
        self._upkeep.reconcile()
        while True:
            with transaction(self.root) as index:
                _, fits = self._upkeep.evict(index, 0)
                if fits:
                    return index.usage()

    def contains(self, identities: Sequence[StorageKey]) -> list[bool]:
        return [self._files.exists(identity.name) for identity in identities]

    def refresh(self, identities: Sequence[StorageKey]) -> list[bool]:
        found = self.contains(identities)
        if positions := {one.name: position for position, one in enumerate(identities) if found[position]}:
            with transaction(self.root) as index:
                index.touch(positions, time.time())
        return found

    def prioritize(self, identities: Sequence[StorageKey], priority: int, ttl: float) -> None:
        positions, now = {one.name: position for position, one in enumerate(identities)}, time.time()
        with transaction(self.root) as index:
            priorities = index.priorities()
            priorities.expire(now)
            priorities.grant(positions, priority, now + ttl)
            index.touch(positions, now)
            if self._budget is not None:
                priorities.limit_to(self._priority_share * self._budget)

    def read_into(self, identity: StorageKey, payload: Sequence[memoryview]) -> bool:
        with suppress(FileNotFoundError), self._files.reading(identity.name) as (descriptor, header, size):
            if size != (expected := sum(map(len, payload))):
                raise Damaged(f"it has {len(header) + size} bytes of {HEADER_BYTES + expected}")
            verify_is(identity, header, fill(descriptor, payload))
            return True
        return False

    def read(self, identity: StorageKey) -> memoryview | None:
        """As `read_into`, for an entry of unknown size."""
        with suppress(FileNotFoundError), self._files.reading(identity.name) as (descriptor, header, size):
            if size != parse(header).payload_bytes:
                raise Damaged("its length is not the one in its header")
            payload = np.empty(size, np.uint8).data
            pieces = [payload[start : start + READ_BYTES] for start in range(0, size or 1, READ_BYTES)]
            verify_is(identity, header, fill(descriptor, pieces))
            return payload
        return None

    def write(self, identity: StorageKey, payload: Sequence[memoryview], tag: Tag | None = None) -> int:
        """Returns how many entries made way."""
        name, header = identity.name, header_for(identity, payload, tag)
        size = on_disk(len(header) + sum(map(len, payload)))
        if self._budget is not None and size > self._budget:
            raise TooLarge(f"a block takes {size} bytes, and the whole budget is {self._budget}")
        num_evicted, has_row = 0, False
        while not has_row:
            with transaction(self.root) as index:
                if self._files.exists(name):
                    index.touch({name: 0}, time.time())
                    return num_evicted
                index.remove([name])
                count, has_row = self._upkeep.evict(index, size)
                num_evicted += count
                if has_row:
                    index.add([(name, identity.namespace, size, time.time())])
        # The file is made after the row's commit and under the lock, so that whoever evicts the row finds it too.
        with transaction(self.root) as index:
            if name not in index or self._files.exists(name):
                return num_evicted
            file = self._files.start(name)
        self._files.finish(name, file, (header, *payload))
        return num_evicted

    def remove_retired(self) -> None:
        """Free at once the room of entries whose epoch has been renewed."""
        with transaction(self.root) as index:
            self._upkeep.remove(index, index.demoted())

    def close(self) -> None:
        pass

    def scan(self, with_times: bool = False) -> Iterator[list[Entry]]:
        """Unfinished files too, since they hold KV."""
        for first in range(256):
            files, times = self._files.starting_with(first, parts=True), {}
            if files and with_times:
                # A directory that cannot be written has only its files' times.
                with suppress(OSError), transaction(self.root) as index:
                    times = index.times_from(first)
            yield [
                Entry(name, parse_if_whole(header), on_disk(stat.st_size), times.get(name) or stat.st_mtime)
                for name, header, stat in headers(files)
            ]

    def remove(self, names: Sequence[str]) -> None:
        if names:
            with transaction(self.root) as index:
                self._upkeep.remove(index, names)

    def usage(self) -> Usage:
        """From the files themselves, so it needs no lock and works on a read-only directory."""
        listings = (self._files.starting_with(first, parts=False) for first in range(256))
        sizes = [stat.st_size for files in listings for stat in stats(files).values()]
        return Usage(len(sizes), sum(map(on_disk, sizes)))

    def verify(self) -> Iterator[tuple[str, str | None]]:
        for name in (name for first in range(256) for name in self._files.starting_with(first, parts=False)):
            try:
                with open(self._files.path(name), "rb", buffering=0) as file:
                    verify(name, file.read(HEADER_BYTES), iter(partial(file.read, READ_BYTES), b""))
            except FileNotFoundError:
                continue
            except (Damaged, OSError) as problem:
                with suppress(OSError), transaction(self.root) as index:
                    self._upkeep.remove(index, [name])
                yield name, str(problem)
            else:
                yield name, None

    def clear(self) -> Usage:
        num_entries = num_bytes = 0
        for first in range(256):
            with transaction(self.root) as index:
                files = stats(self._files.starting_with(first, parts=True))
                self._upkeep.remove(index, files.keys() | index.times_from(first).keys())
            num_entries += len(files)
            num_bytes += sum(on_disk(stat.st_size) for stat in files.values())
        return Usage(num_entries, num_bytes)
