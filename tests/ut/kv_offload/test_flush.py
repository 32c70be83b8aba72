"""The account that a stopping engine gives of its queued blocks."""

import logging
import re

import pytest

from rigs.waiting import wait_until
from tests.ut.kv_offload.support import Engine, Gated, chain
from vllm_ascend_cache.storage.disk.store import DiskStore

A, B = chain("a", 6), chain("b", 4)


@pytest.fixture
def disk(tmp_path):
    return DiskStore(tmp_path, 1 << 30)


@pytest.fixture
def accounts(caplog):
    """Gives a level, a tier, and the blocks saved and lost, for each line so far."""
    caplog.set_level(logging.INFO, "vllm.ascend_cache")
    pattern = re.compile(r"KV tier '(\w+)' at shutdown: (\d+) queued block\(s\) saved and (\d+) lost")

    def read():
        matches = ((record.levelname, pattern.match(record.getMessage())) for record in caplog.records)
        return [(level, match[1], int(match[2]), int(match[3])) for level, match in matches if match]

    return read


def test_only_the_blocks_that_were_queued_at_the_stop_are_counted_and_only_once(disk, accounts, caplog):
    store = Gated(disk, "write")
    store.gate.set()
    with Engine(20, disk=store) as engine:
        engine.serve(A)
        engine.settle()
        store.gate.clear()
        engine.serve(B)
        engine.tiers.flush.begin()
        assert "writing 4 queued block(s), for up to 60 s" in caplog.text
        store.gate.set()
        engine.tiers.close()
    assert accounts() == [("INFO", "disk", 4, 0)]
    assert disk.usage().num_entries == 10


def test_a_tier_that_hangs_loses_its_blocks_and_holds_up_no_other(disk, tmp_path, accounts, monkeypatch):
    hanging, other = Gated(disk, "write"), DiskStore(tmp_path / "other", 1 << 30)
    # A store reports no usage.
    monkeypatch.setattr(other, "maintain", other.create)
    with Engine(20, disk=hanging, store=other) as engine:
        engine.serve(A)
        engine.tiers.flush.seconds = 0
        wait_until(lambda: not engine.tiers.secondary[1].is_writing)
    hanging.gate.set()
    assert accounts() == [("WARNING", "disk", 0, 6), ("INFO", "store", 0, 0)]
    assert other.usage().num_entries == 6


def test_blocks_that_a_failing_tier_drops_are_lost_unless_that_was_before_the_stop(disk, accounts, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(disk, "write", fail)
    store = Gated(disk, "write")
    store.gate.set()
    with Engine(20, disk=store) as engine:
        engine.serve(A)
        engine.settle()
        store.gate.clear()
        engine.serve(B)
        engine.tiers.flush.begin()
        store.gate.set()
    assert accounts() == [("WARNING", "disk", 0, 4)]


def test_blocks_that_have_not_left_the_device_are_lost(disk, accounts):
    with Engine(20, disk=disk) as engine:
        engine.start_store(engine.begin(B), B)
    assert accounts() == [("WARNING", "disk", 0, 4)]


def test_with_nothing_queued_a_hanging_tier_does_not_get_the_whole_time(disk, accounts):
    store = Gated(disk, "maintain")
    with Engine(20, disk=store) as engine:
        engine.tiers.flush.seconds = 3600
    store.gate.set()
    assert accounts() == [("INFO", "disk", 0, 0)]
    assert engine.tiers.flush.seconds_left > 0
