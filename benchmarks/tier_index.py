"""The time and memory that it takes to open a disk tier, by its number of entries.

    python -m benchmarks.tier_index [DIRECTORY]

The files are empty, since opening reads none. After a reboot the index is compared with the files' names, and a lost
one is rebuilt. Both run on the writing thread, and reads are served meanwhile.
"""

import hashlib
import os
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import psutil

from vllm_ascend_cache.storage.disk import upkeep
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.format import StorageKey


def fill(store: DiskStore, start: int, stop: int) -> None:
    for first in range(256):
        (store.root / "blocks" / f"{first:02x}").mkdir(exist_ok=True)
    for number in range(start, stop):
        name = hashlib.sha1(b"%d" % number).hexdigest()
        os.mknod(f"{store.root}/blocks/{name[:2]}/{name}")


def seconds_to_open(directory: Path) -> float:
    """As an engine does it, up to its first write."""
    started, store = time.perf_counter(), DiskStore(directory, 1 << 50)
    store.maintain()
    store.write(StorageKey(bytes(32), store.epoch(bytes(32)), os.urandom(8)), [memoryview(bytes(4096))])
    return time.perf_counter() - started


def main() -> None:
    print("| Entries | Open | Python's peak | Growth of RSS | Index file | After a reboot | Rebuild |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as name:
        store, filled = DiskStore(directory := Path(name)), 0
        store.create()
        for count in (100_000, 1_000_000):
            fill(store, filled, count)
            filled, index, before = count, store.root / "index.sqlite", psutil.Process().memory_info().rss
            index.unlink(missing_ok=True)
            rebuild, opening = seconds_to_open(directory), seconds_to_open(directory)
            with mock.patch.object(upkeep, "boot_id", return_value="a later one"):
                rebooted = seconds_to_open(directory)
            assert store.maintain().num_entries > count
            tracemalloc.start()
            seconds_to_open(directory)
            peak, growth = tracemalloc.get_traced_memory()[1], psutil.Process().memory_info().rss - before
            tracemalloc.stop()
            cells = f"{1000 * opening:.1f} ms | {peak / 1e3:.0f} kB | {growth / 1e6:.0f} MB"
            print(f"| {count:,} | {cells} | {index.stat().st_size / 1e6:.0f} MB | {rebooted:.1f} s | {rebuild:.1f} s |")


if __name__ == "__main__":
    main()
