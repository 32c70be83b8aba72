"""A directory of entries under one budget, for any number of engines."""

import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from vllm_ascend_cache.storage.base import Usage
from vllm_ascend_cache.storage.disk_index import Index, transaction
from vllm_ascend_cache.storage.epochs import new_epoch
from vllm_ascend_cache.storage.file_io import PAGE, READ_BYTES, fill
from vllm_ascend_cache.storage.format import (
    EPOCH_BYTES,
    HEADER_BYTES,
    VERSION,
    Damaged,
    StorageKey,
    Uncheckable,
    header_for,
    parse,
    verify,
    verify_is,
)

SUBDIRECTORY = f"vllm-ascend-cache-v{VERSION}"

_OUR_FILE = re.compile(r"([0-9a-f]{40})(\.part)?")
_OWNER_BYTES = 8
_BATCH = 256


class TooLarge(OSError):
    pass


class DiskStore:
    """A `StorageBackend` in `directory`'s own subdirectory. It touches nothing else there."""

    def __init__(self, directory: Path, budget: int | None = None) -> None:
        self.root = directory.absolute() / SUBDIRECTORY
        self._budget = budget
        self._blocks = str(self.root / "blocks")

    def create(self) -> None:
        self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
        for directory in (self.root, self.root / "blocks", self.root / "epochs"):
            directory.mkdir(0o700, exist_ok=True)

    def maintain(self) -> Usage:
        self.create()
        with transaction(self.root) as index:
            is_current = index.boot == _boot()
        if not is_current:
            self._reconcile()
        while True:
            with transaction(self.root) as index:
                if self._evict(index, 0, []):
                    return index.usage()

    def epoch(self, namespace: bytes) -> bytes:
        if epoch := self.find_epoch(namespace):
            return epoch
        self.create()
        with transaction(self.root):
            return self.find_epoch(namespace) or self._write_epoch(namespace, new_epoch())

    def find_epoch(self, namespace: bytes) -> bytes | None:
        with suppress(FileNotFoundError), self._epoch_path(namespace).open("rb") as file:
            if len(epoch := file.read(EPOCH_BYTES + 1)) == EPOCH_BYTES:
                return epoch
        return None

    def renew_epoch(self, namespace: bytes, reset_time: int = 0) -> None:
        self.create()
        try:
            with transaction(self.root):
                self._write_epoch(namespace, new_epoch(reset_time))
        except OSError:
            # A deletion works on a full disk too.
            self._epoch_path(namespace).unlink(missing_ok=True)
            if reset_time:
                raise
        finally:
            _sync(self.root / "epochs")
        with suppress(OSError), transaction(self.root) as index:
            index.demote(namespace[:_OWNER_BYTES])

    def contains(self, identities: Sequence[StorageKey]) -> list[bool]:
        return [os.path.exists(self._path(identity.name)) for identity in identities]

    def refresh(self, identities: Sequence[StorageKey]) -> list[bool]:
        found, now = self.contains(identities), time.time()
        # A little older towards the tail, which is useless without the head.
        times = {one.name: now - 1e-6 * position for position, one in enumerate(identities) if found[position]}
        if times:
            with transaction(self.root) as index:
                index.touch(times)
        return found

    def read_into(self, identity: StorageKey, payload: Sequence[memoryview]) -> bool:
        with suppress(FileNotFoundError), self._reading(identity) as (descriptor, header, size):
            if size != (expected := sum(map(len, payload))):
                raise Damaged(f"it has {len(header) + size} bytes of {HEADER_BYTES + expected}")
            verify_is(identity, header, fill(descriptor, payload))
            return True
        return False

    def read(self, identity: StorageKey) -> memoryview | None:
        """As `read_into`, for an entry of unknown size."""
        with suppress(FileNotFoundError), self._reading(identity) as (descriptor, header, size):
            if size != parse(header).payload_bytes:
                raise Damaged("its length is not the one in its header")
            payload = np.empty(size, np.uint8).data
            pieces = [payload[start : start + READ_BYTES] for start in range(0, size or 1, READ_BYTES)]
            verify_is(identity, header, fill(descriptor, pieces))
            return payload
        return None

    def write(self, identity: StorageKey, payload: Sequence[memoryview]) -> list[str]:
        """Returns the names of the entries that made way."""
        name, header = identity.name, header_for(identity, payload)
        path, size = self._path(name), _on_disk(len(header) + sum(map(len, payload)))
        if self._budget is not None and size > self._budget:
            raise TooLarge(f"a block takes {size} bytes, and the whole budget is {self._budget}")
        evicted: list[str] = []
        has_row = False
        while not has_row:
            with transaction(self.root) as index:
                if os.path.exists(path):
                    index.touch({name: time.time()})
                    return evicted
                index.remove([name])
                if has_row := self._evict(index, size, evicted):
                    index.add([(name, identity.namespace[:_OWNER_BYTES], size, time.time())])
        # Once the row is committed, and under the lock, so that whoever evicts the row finds this file too.
        with transaction(self.root) as index:
            if name not in index or os.path.exists(path):
                return evicted
            Path(path).parent.mkdir(0o700, exist_ok=True)
            file = open(os.open(f"{path}.part", os.O_WRONLY | os.O_CREAT, 0o600), "wb")  # noqa: SIM115
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), os.stat(f"{path}.part")):
                    return evicted
            except (BlockingIOError, FileNotFoundError):
                return evicted  # Another engine is writing it, has just done so, or has evicted it.
            try:
                file.truncate()
                file.writelines((header, *payload))
                file.flush()
                with suppress(FileNotFoundError):
                    os.replace(f"{path}.part", path)
            except OSError:
                self._unlink(name)
                raise
        return evicted

    def remove_retired(self) -> None:
        """Free at once the room of entries whose epoch has been renewed."""
        with transaction(self.root) as index:
            self._remove(index, index.demoted())

    def close(self) -> None:
        pass

    def usage(self) -> Usage:
        """From the files themselves, so it needs no lock and works on a read-only directory."""
        sizes = [stat.st_size for first in range(256) for stat in _stats(self._files(first, parts=False)).values()]
        return Usage(len(sizes), sum(map(_on_disk, sizes)))

    def verify(self) -> Iterator[tuple[str, str | None]]:
        for name in (name for first in range(256) for name in self._files(first, parts=False)):
            try:
                with open(self._path(name), "rb", buffering=0) as file:
                    verify(name, file.read(HEADER_BYTES), iter(partial(file.read, READ_BYTES), b""))
            except FileNotFoundError:
                continue
            except Uncheckable:
                raise
            except (Damaged, OSError) as problem:
                with suppress(OSError), transaction(self.root) as index:
                    self._remove(index, [name])
                yield name, str(problem)
            else:
                yield name, None

    def clear(self) -> Usage:
        num_entries = num_bytes = 0
        for first in range(256):
            with transaction(self.root) as index:
                files = _stats(self._files(first, parts=True))
                self._remove(index, files.keys() | index.names_from(first))
            num_entries += len(files)
            num_bytes += sum(_on_disk(stat.st_size) for stat in files.values())
        return Usage(num_entries, num_bytes)

    @contextmanager
    def _reading(self, identity: StorageKey) -> Iterator[tuple[int, bytes, int]]:
        """The file, its header, and the number of bytes after that. Raises FileNotFoundError."""
        path = self._path(identity.name)
        try:
            with open(path, "rb", buffering=0) as file:
                header = file.read(HEADER_BYTES)
                yield file.fileno(), header, os.fstat(file.fileno()).st_size - len(header)
        except Damaged:
            # Its row stays, since a reader never waits for the index. The next write takes it over.
            with suppress(OSError):
                os.unlink(path)
            raise

    def _path(self, name: str) -> str:
        return f"{self._blocks}/{name[:2]}/{name}"

    def _epoch_path(self, namespace: bytes) -> Path:
        return self.root / "epochs" / namespace.hex()

    def _write_epoch(self, namespace: bytes, epoch: bytes) -> bytes:
        """Under the lock."""
        part = self._epoch_path(namespace).with_suffix(".part")
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(epoch)
        part.replace(self._epoch_path(namespace))
        return epoch

    def _evict(self, index: Index, room: int, evicted: list[str]) -> bool:
        """Remove at most a batch of entries, so that other engines get their turn. True once `room` bytes fit."""
        excess = 0 if self._budget is None else index.usage().num_bytes + room - self._budget
        victims = []
        for name, size in index.oldest(_BATCH) if excess > 0 else ():
            if excess > 0:
                victims.append(name)
                excess -= size
        self._remove(index, victims)
        evicted += victims
        return excess <= 0 or not victims

    def _remove(self, index: Index, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:
            self._unlink(name)
        index.remove(names)

    def _unlink(self, name: str) -> None:
        # In this order, a writer's rename cannot slip between the two.
        for path in (f"{self._path(name)}.part", self._path(name)):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def _files(self, first_byte: int, parts: bool) -> dict[str, os.DirEntry[str]]:
        """Our files whose names start with this byte; with `parts`, unfinished ones too."""
        found, prefix = {}, f"{first_byte:02x}"
        with suppress(FileNotFoundError), os.scandir(f"{self._blocks}/{prefix}") as files:
            for file in files:
                match = _OUR_FILE.fullmatch(file.name)
                if match and file.name.startswith(prefix) and (parts or not match[2]):
                    found[match[1]] = file
        return found

    def _reconcile(self) -> None:
        """Make the rows match the files, after a reboot or the loss of the index."""
        for first in range(256):
            with transaction(self.root) as index:
                files, known = self._files(first, parts=True), index.names_from(first)
                index.remove(known - files.keys())
                new = _stats({name: file for name, file in files.items() if name not in known})
                index.add((name, b"", _on_disk(stat.st_size), stat.st_mtime) for name, stat in new.items())
        with transaction(self.root) as index:
            index.boot = _boot()


def _stats(files: dict[str, os.DirEntry[str]]) -> dict[str, os.stat_result]:
    """Of those that are still there. Each may cost a read from the disk, which listing it did not."""
    stats = {}
    for name, file in files.items():
        with suppress(FileNotFoundError):
            stats[name] = file.stat(follow_symlinks=False)
    return stats


def _on_disk(size: int) -> int:
    return size + -size % PAGE


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@cache
def _boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "unknown"
