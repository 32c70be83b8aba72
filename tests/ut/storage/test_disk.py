import errno
import fcntl
import itertools
import json
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from sqlite3 import connect
from unittest.mock import ANY

import psutil
import pytest

from tests.ut.kv_offload.support import NAMESPACE, identity, payload, reads_back
from vllm_ascend_cache.storage.disk import upkeep
from vllm_ascend_cache.storage.disk.index import transaction
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.format import Damaged
from vllm_ascend_cache.tools.bench.page_cache import drop_page_cache
from vllm_ascend_cache.tools.main import main

ENTRY = 8192


def opened(directory, entries=100):
    store = DiskStore(directory, entries * ENTRY)
    store.maintain()
    return store


def write(store, *numbers):
    for number in numbers:
        store.write(identity(number), payload(identity(number)))


def held(store, numbers):
    return [number for number in numbers if reads_back(store, identity(number))]


def files(store):
    return list(store.root.glob("blocks/*/*"))


def bytes_in_files(store):
    total = 0
    for file in files(store):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def test_everything_is_the_owners_alone(tmp_path):
    mask = os.umask(0)
    try:
        store = opened(tmp_path / "new")
        store.epoch(NAMESPACE)
        write(store, 0)
    finally:
        os.umask(mask)
    assert len(files(store)) == 1
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]


def test_the_budget_holds_across_restarts_and_when_it_shrinks(tmp_path):
    write(opened(tmp_path, 5), *range(8))
    write(store := opened(tmp_path, 5), 8, 9)
    assert held(store, range(10)) == [5, 6, 7, 8, 9]
    assert held(opened(tmp_path, 2), range(10)) == [8, 9]


def test_a_used_prefix_outlives_an_idle_one_and_loses_its_tail_first(tmp_path):
    write(store := opened(tmp_path, 5), *range(5))
    assert store.refresh([identity(number) for number in (0, 1, 2, 99)]) == [True, True, True, False]
    time.sleep(0.001)
    write(store, 5, 6, 7)
    assert held(store, range(8)) == [0, 1, 5, 6, 7]


def test_a_block_larger_than_the_budget_evicts_nothing(tmp_path):
    write(store := opened(tmp_path, 2), 0)
    with pytest.raises(OSError, match="whole budget"):
        store.write(identity(1), payload(identity(1), size=3 * ENTRY))
    assert held(store, [0]) == [0]


def test_a_renewed_epoch_reaches_other_engines_and_its_entries_go_first(tmp_path):
    one, other, kept = opened(tmp_path, 2), opened(tmp_path, 2), identity("kept", namespace=bytes(32))
    epoch, unrelated = one.epoch(NAMESPACE), one.epoch(bytes(32))
    assert other.epoch(NAMESPACE) == epoch
    one.write(kept, payload(kept))
    write(one, 0)
    one.renew_epoch(NAMESPACE)
    assert other.epoch(NAMESPACE) != epoch and other.epoch(bytes(32)) == unrelated
    write(other, 1)
    assert reads_back(one, kept) and held(one, [0, 1]) == [1]


@pytest.mark.parametrize("damage", ["deleted", "garbage", "rows lost in a power cut"])
def test_a_damaged_index_is_rebuilt_from_the_files(tmp_path, monkeypatch, damage):
    write(store := opened(tmp_path, 5), *range(5))
    index = store.root / "index.sqlite"
    if damage == "deleted":
        index.unlink()
    elif damage == "garbage":
        index.write_bytes(random.Random(0).randbytes(20000))
        with pytest.raises(OSError, match=r"index\.sqlite"):
            store.maintain()
    else:
        with closing(connect(index)) as database, database:
            database.executescript("DELETE FROM entries")
        monkeypatch.setattr(upkeep, "boot_id", lambda: "a later one")
    assert store.maintain() == (5, 5 * ENTRY)
    write(store, 5, 6)
    assert len(files(store)) == 5


def test_a_reboot_gives_back_the_room_of_files_that_were_lost(tmp_path, monkeypatch):
    write(store := opened(tmp_path, 5), *range(5))
    next(store.root.glob(f"blocks/*/{identity(4).name}")).unlink()
    monkeypatch.setattr(upkeep, "boot_id", lambda: "a later one")
    assert store.maintain() == (4, 4 * ENTRY)
    write(store, 5)
    assert held(store, range(6)) == [0, 1, 2, 3, 5]


def test_a_full_disk_leaves_no_part_of_an_entry(tmp_path):
    store, limits = opened(tmp_path, 1000), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            store.write(identity(0), payload(identity(0), size=1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG and not files(store)
    write(store, 0)
    assert held(store, [0]) == [0]


def test_one_ranks_missing_share_is_a_miss_for_all(tmp_path):
    write(store := opened(tmp_path), 0)
    with pytest.raises(Damaged, match="8192 bytes of 12288"):
        reads_back(store, identity(0), size=8192)


# Forks from a small process, which takes a millisecond, and stands a little between the tests and any stray signal.
WRITERS = """
import os, random, signal, sys, time
from pathlib import Path
from tests.ut.kv_offload.support import identity, payload
from vllm_ascend_cache.storage.disk.store import DiskStore

directory, budget, size, seed, kills = Path(sys.argv[1]), *map(int, sys.argv[2:])
rng, blocks = random.Random(seed), [(one := identity(n), payload(one, size, size // 4)) for n in range(30)]
for kill in range(kills):
    order, (ready, started) = rng.sample(blocks, 30), os.pipe()
    if not (child := os.fork()):
        store = DiskStore(directory, budget)
        if kill % 2:  # However slow the machine is, some writes end.
            store.write(*order[-1])
        os.write(started, b".")
        for block in order * 1000:
            store.write(*block)
    os.read(ready, 1)
    time.sleep(rng.uniform(0, 0.012))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    os.close(ready), os.close(started)
"""


def test_200_kills_of_two_writers_leave_whole_entries_within_the_budget(tmp_path):
    size = 1 << 18
    budget = 10 * (size + 4096)
    store = DiskStore(tmp_path, budget)
    store.maintain()
    commands = ([sys.executable, "-c", WRITERS, tmp_path, *map(str, (budget, size, seed, 100))] for seed in (1, 2))
    writers, hits, unfinished = list(map(subprocess.Popen, commands)), 0, 0
    for number in itertools.cycle(range(30)):
        if all(writer.poll() is not None for writer in writers):
            break
        hits += reads_back(store, identity(number), size, size // 4)
        unfinished += any(store.root.glob("blocks/*/*.part"))
        time.sleep(0.002)
    assert [writer.returncode for writer in writers] == [0, 0]
    assert hits
    assert unfinished
    assert bytes_in_files(store) <= store.maintain().num_bytes <= budget
    assert {problem for _, problem in store.verify()} == {None}
    for number in range(100, 110):
        store.write(identity(number), payload(identity(number), size))
    assert len(files(store)) == 10 and bytes_in_files(store) == budget


def command(capsys, *arguments):
    status = main(["store", *map(str, arguments), "--json"])
    captured = capsys.readouterr()
    return status, json.loads(captured.out) if captured.out else captured.err


def test_the_command_counts_verifies_and_clears_only_our_files(tmp_path, capsys):
    write(store := opened(tmp_path), *range(4))
    damaged = files(store)[0]
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    foreign = [tmp_path / "notes.txt", damaged.with_name("notes.txt"), store.root / "blocks" / ("0" * 40)]
    for path in foreign:
        path.write_text("mine")

    assert command(capsys, "stats", tmp_path) == (0, {"entries": 4, "bytes": 4 * ENTRY, "namespaces": [ANY]})
    problems = [{"name": damaged.name, "problem": "its checksum does not match"}]
    assert command(capsys, "verify", tmp_path) == (1, {"entries": 4, "damaged": problems})
    assert command(capsys, "verify", store.root) == (0, {"entries": 3, "damaged": []})
    assert command(capsys, "clear", tmp_path) == (0, {"entries": 3, "bytes": 3 * ENTRY})
    assert store.maintain() == (0, 0) and all(path.read_text() == "mine" for path in foreign)
    write(store, 9)
    assert held(store, [9]) == [9]


@pytest.mark.parametrize("action", ["stats", "verify", "clear"])
def test_the_command_refuses_a_directory_that_is_not_a_store(tmp_path, capsys, action):
    status, message = command(capsys, action, tmp_path)
    assert status == 2 and "holds no KV store" in message and not list(tmp_path.iterdir())


def test_a_writer_that_is_stopped_with_the_lock_does_not_hold_up_readers(tmp_path):
    write(store := opened(tmp_path), 0)
    epoch = store.epoch(NAMESPACE)
    script = "import fcntl, sys, time; fcntl.flock(f := open(sys.argv[1]), fcntl.LOCK_EX); print(); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-uc", script, store.root / "lock"], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert store.epoch(NAMESPACE) == epoch and store.contains([identity(0)]) == [True] and held(store, [0]) == [0]
        holder.send_signal(signal.SIGKILL)


@pytest.mark.parametrize("lacking", [[], ["RWF_NOWAIT"], ["preadv"]], ids=str)
def test_aligned_blocks_are_read_past_the_page_cache_and_still_checked(tmp_path, monkeypatch, lacking):
    for name in lacking:  # As in a Python that was built for an old C library.
        monkeypatch.delattr(os, name, raising=False)
    store, block = opened(tmp_path, 1000), identity(0)
    store.write(block, [memoryview(data := os.urandom(1 << 20))])
    room = memoryview(mmap.mmap(-1, len(data)))

    def read():
        drop_page_cache(files(store))
        return store.read_into(block, [room[:4096], room[4096:]])

    assert read() and room == data
    with files(store)[0].open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", len(data))
    with pytest.raises(Damaged):
        read()


def test_a_child_that_inherits_the_lock_does_not_keep_it(tmp_path):
    with transaction(tmp_path):
        (held,) = (one.fd for one in psutil.Process().open_files() if one.path == str(tmp_path / "lock"))
        inherited = os.dup(held)
    with (tmp_path / "lock").open() as other, open(inherited):
        assert fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
