"""What one request with a priority costs a disk's writer, by the number of entries that have one.

python -m benchmarks.disk_priorities
"""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.retention import print_header, print_row
from vllm_ascend_cache.storage.disk.index import transaction
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.format import StorageKey

NUM_REQUESTS, BLOCKS_EACH = 50, 32


def median_seconds(directory: Path, count: int) -> float:
    """The priorities are at their limit, so each request also ends as many as it grants."""
    keys = [StorageKey(bytes(32), bytes(16), b"%d" % number) for number in range(count + NUM_REQUESTS * BLOCKS_EACH)]
    (store := DiskStore(directory, 2 * count)).create()
    with transaction(store.root) as index:
        index.add((key.name, b"", 1, time.time()) for key in keys)
    store.prioritize(keys[:count], 10, 3600)
    seconds = []
    for start in range(count, len(keys), BLOCKS_EACH):
        started = time.perf_counter()
        store.prioritize(keys[start : start + BLOCKS_EACH], 20, 3600)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main() -> None:
    print_header("Entries with a priority", f"One request of {BLOCKS_EACH} blocks")
    for count in (5_000, 50_000, 500_000):
        with tempfile.TemporaryDirectory() as directory:
            print_row(f"{count:,}", f"{1000 * median_seconds(Path(directory), count):.1f} ms")


if __name__ == "__main__":
    main()
