"""Priorities on the disk."""

import time

import pytest

from tests.ut.kv_offload.support import Engine, chain, identity
from tests.ut.storage.test_disk import ENTRY, held, opened, write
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
