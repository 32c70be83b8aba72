"""The time of `store stats` and `store clear --salt`, by the number of entries.

    simulator/run python -m benchmarks.store_command [--entries N...]

An entry is only its header, since neither command reads more. One in ten has the salt. The entries are dropped from the
page cache first, and the store is on loopback. It needs valkey-server on PATH, and 5 kB for each entry.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.retention import print_header, print_row
from rigs import servers
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.format import StorageKey, header_for
from vllm_ascend_cache.storage.tags import Tag, tenant_of
from vllm_ascend_cache.storage.valkey.store import PREFIX, ValkeyStore
from vllm_ascend_cache.tools.bench.page_cache import drop_page_cache
from vllm_ascend_cache.tools.main import main as command

NAMESPACE = bytes(32)
TAGS = [Tag(tenant_of(str(number))) for number in range(10)]


def headers(count: int, epoch: bytes) -> Iterator[tuple[str, bytes]]:
    for number in range(count):
        identity = StorageKey(NAMESPACE, epoch, b"%d" % number)
        yield identity.name, header_for(identity, [], TAGS[number % len(TAGS)])


@contextlib.contextmanager
def disk(count: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        store = DiskStore(Path(directory))
        epoch = store.epoch(NAMESPACE)
        for first in range(256):
            (store.root / "blocks" / f"{first:02x}").mkdir()
        for name, header in headers(count, epoch):
            with open(f"{store.root}/blocks/{name[:2]}/{name}", "wb") as file:
                file.write(header)
        store.maintain()
        yield directory


@contextlib.contextmanager
def valkey(count: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory, servers.Valkey(Path(directory)) as server:
        batch = server.client.pipeline(transaction=False)
        for name, header in headers(count, ValkeyStore(server.url, 30, 86400).epoch(NAMESPACE)):
            key = f"{PREFIX}block:{{{name}}}"
            if len(batch.hset(key, "header", header).expire(key, 86400)) >= 2000:
                batch.execute()
        batch.execute()
        yield server.url


def seconds(num_entries: int, action: str, place: str, *options: str) -> str:
    if "://" not in place:  # Or a small tier would be read from RAM, and a large one from the disk.
        os.sync()  # Far quicker than a sync of each file.
        drop_page_cache(Path(place).glob("*/blocks/*/*"))
    started = time.perf_counter()
    with contextlib.redirect_stdout(printed := io.StringIO()):
        assert command(["store", action, place, *options, "--json"]) == 0
    assert json.loads(printed.getvalue())["entries"] == num_entries
    return f"{time.perf_counter() - started:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entries", type=int, nargs="+", default=[100_000, 1_000_000])
    counts = parser.parse_args().entries
    print_header("Tier", "Entries", "stats", "clear --salt")
    for name, filled in {"Disk": disk, "Store": valkey}.items():
        for count in counts:
            with filled(count) as place:
                times = seconds(count, "stats", place), seconds(-(-count // 10), "clear", place, "--salt", "0")
                print_row(name, f"{count:,}", *times)


if __name__ == "__main__":
    main()
