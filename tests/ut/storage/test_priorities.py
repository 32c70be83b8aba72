"""Priorities on the disk."""

import sqlite3
import time
from contextlib import closing
from functools import partial

import pytest

from tests.ut.kv_offload.support import Engine, chain, identity
from tests.ut.storage.test_disk import ENTRY, held, opened, write
from vllm_ascend_cache.storage.disk.index import transaction
from vllm_ascend_cache.storage.disk.store import DiskStore


def prioritize(store, numbers, priority, ttl=1000):
    store.prioritize(list(map(identity, numbers)), priority, ttl)


@pytest.fixture
def later(monkeypatch):
    now = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: now() + seconds)


def test_a_prompt_with_a_priority_survives_a_restart_and_a_flood_and_no_other_does(tmp_path):
    warmed, plain = chain("warmed", 4), chain("plain", 4)
    with Engine(8, disk=DiskStore(tmp_path, 12 * ENTRY)) as engine:
        engine.serve(plain)
        engine.serve(warmed, priority=50, ttl=1000)
    with Engine(8, disk=DiskStore(tmp_path, 12 * ENTRY)) as engine:
        for number in range(8):
            engine.serve(chain(number, 4))
            engine.settle()
        assert engine.serve(warmed) == 4 and engine.count("disk", "hits") == 4 * 16
        assert engine.serve(plain) == 0


def test_a_priority_ends_with_its_time_and_none_lowers_or_shortens_another(tmp_path, later):
    write(store := opened(tmp_path, 6), 0, 1)
    prioritize(store, [0], 10, ttl=1000)
    prioritize(store, [0, 1], 90, ttl=100)
    prioritize(store, [0, 1], 90, ttl=1)
    later(50)
    store.refresh([identity(0), identity(1)])
    write(store, *range(10, 20))
    assert held(store, [0, 1]) == [0, 1]
    later(500)
    write(store, *range(20, 30))
    assert held(store, [0, 1]) == [0]
    later(1001)
    write(store, *range(30, 40))
    assert held(store, [0, 1]) == []


def test_beyond_their_share_the_lowest_priorities_end_early_and_tails_first(tmp_path):
    write(store := opened(tmp_path, 10), *range(7))
    prioritize(store, [0, 1, 2, 3], 20)
    prioritize(store, [4, 5, 6], 80)
    write(store, *range(10, 30))
    assert held(store, range(7)) == [0, 1, 4, 5, 6]


def test_priorities_never_stop_a_write_and_do_not_outlive_their_entry(tmp_path):
    store = DiskStore(tmp_path, 3 * ENTRY, priority_share=1)
    store.maintain()
    write(store, 0, 1, 2)
    prioritize(store, [0, 1, 2], 50)
    write(store, 3)
    assert held(store, range(4)) == [0, 1, 3]
    write(store, 2)
    prioritize(store, [0], 60)
    write(store, 4)
    assert held(store, range(5)) == [0, 1, 4]


def steps_of(action, monkeypatch):
    """Those of SQLite's virtual machine."""
    steps, connect = [], sqlite3.connect

    def counting(path):
        (database := connect(path)).set_progress_handler(lambda: steps.append(None), 1)
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", counting)
        action()
    return len(steps)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_priority_costs_the_same_however_many_entries_have_one(tmp_path, monkeypatch, is_full):
    costs = []
    for count in (100, 5000):
        store = DiskStore(tmp_path / str(count), (2 if is_full else 4) * count)
        store.create()
        with transaction(store.root) as index:
            index.add((identity(number).name, b"", 1, time.time()) for number in range(count + 8))
        prioritize(store, range(count), 10)
        costs.append(steps_of(partial(prioritize, store, range(count, count + 8), 20), monkeypatch))
    assert costs[1] < 1.1 * costs[0]


def test_the_sum_of_prioritised_bytes_follows_every_change_and_an_index_that_lacked_it(tmp_path, later):
    write(store := opened(tmp_path, 12), *range(8))
    prioritize(store, [0, 1, 2], 10, ttl=100)
    with closing(sqlite3.connect(store.root / "index.sqlite")) as database:
        triggers = "".join(f"DROP TRIGGER sum_{name};" for name in ("added", "removed", "changed"))
        database.executescript(f"{triggers} DROP TABLE prioritised")

        def num_prioritised():
            return database.execute("SELECT size FROM prioritised").fetchone()[0] / ENTRY

        prioritize(store, [2, 3], 20)
        assert num_prioritised() == 4
        store.remove([identity(3).name])
        assert num_prioritised() == 3
        later(200)
        prioritize(store, [4], 5)
        assert num_prioritised() == 2
