"""Keeps a directory's index and its files in agreement, and within the budget."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from vllm_ascend_cache.storage.disk.files import EntryFiles, on_disk, stats
from vllm_ascend_cache.storage.disk.index import Index, transaction

_BATCH = 256


class Upkeep:
    def __init__(self, root: Path, files: EntryFiles, budget: int | None) -> None:
        self._root = root
        self._files = files
        self._budget = budget

    def reconcile(self) -> None:
        """Make the rows match the files, once after each host's reboot and after the loss of the index."""
        with transaction(self._root) as index:
            if index.was_reconciled_in(boot_id()):
                return
        for first in range(256):
            with transaction(self._root) as index:
                files, known = self._files.starting_with(first, parts=True), index.times_from(first).keys()
                index.remove(known - files.keys())
                new = stats({name: file for name, file in files.items() if name not in known})
                index.add((name, b"", on_disk(stat.st_size), stat.st_mtime) for name, stat in new.items())
        with transaction(self._root) as index:
            index.mark_reconciled_in(boot_id())

    def evict(self, index: Index, room: int) -> tuple[int, bool]:
        """Remove at most a batch, so that other engines get their turn. Returns how many, and if `room` bytes fit."""
        excess = 0 if self._budget is None else index.usage().num_bytes + room - self._budget
        if excess > 0:
            index.priorities().expire(time.time())
        victims = []
        for name, size in index.oldest(_BATCH) if excess > 0 else ():
            if excess > 0:
                victims.append(name)
                excess -= size
        self.remove(index, victims)
        return len(victims), excess <= 0 or not victims

    def remove(self, index: Index, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:
            self._files.unlink(name)
        index.remove(names)


@cache
def boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "unknown"
