"""What an engine knows of erasures through outages, flushes and restarts, on a simulated clock."""

import random
import shutil
from pathlib import Path

import pytest

from rigs.simulation.storage import SimulatedStorage
from tests.ut.kv_offload.support import NAMESPACE, Engine, chain, identity
from vllm_ascend_cache.kv_offload.hand_off import HandOff, SeenErasures
from vllm_ascend_cache.kv_offload.scheduler import host
from vllm_ascend_cache.storage.blobs import Blob
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.erasing import Staleness
from vllm_ascend_cache.storage.erasures import EVERY_MODEL, Erasures
from vllm_ascend_cache.storage.tags import UNSALTED, Tag, tenant_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
ALICE, BOB = Tag(tenant_of("alice")), Tag(tenant_of("bob"))
A, B, PLAIN = chain("a", 3), chain("b", 3), chain("plain", 3)


@pytest.fixture
def storage(runtime):
    return lambda: SimulatedStorage(runtime, random.Random(0))


@pytest.fixture
def disk(storage):
    return storage()


@pytest.fixture
def store(storage):
    return storage()


@pytest.fixture
def start(runtime, disk, store):
    return lambda disk=disk: Engine(20, runtime=runtime, disk=disk, store=store)


def filled(engine):
    for hashes, tag in ((A, ALICE), (B, BOB), (PLAIN, UNSALTED)):
        engine.serve(hashes, tag=tag)
    engine.settle()
    return engine


def tenants_in(storage):
    return {storage.tags[name] for name in storage.entries}


def test_a_full_tier_loses_the_bytes_and_then_takes_the_record(start, runtime, disk, store):
    filled(start())
    store.full_at = len(store.entries)
    disk.announce([ALICE.tenant])
    runtime.sleep(2)
    assert tenants_in(store) == {BOB, UNSALTED}
    assert store.records.erasures().covers(ALICE)


@pytest.mark.parametrize("seconds", [0.3, 3])
def test_a_models_erasure_outlives_an_idle_engine_and_the_store(start, runtime, store, seconds):
    engine = filled(start())
    store.announce(namespaces=[NAMESPACE])
    runtime.sleep(seconds)
    engine.tiers.close()
    store.restart()
    assert start().serve(PLAIN) == 0


def test_a_models_erasure_outlives_its_epoch(start, store):
    filled(start()).tiers.close()
    store.announce(namespaces=[NAMESPACE])
    del store.blobs[Blob("epoch", NAMESPACE)]
    assert start().serve(PLAIN) == 0


def test_clearing_a_store_leaves_the_models_that_have_none(start, runtime, disk, store):
    store.records.add_erasures(Erasures({EVERY_MODEL: 5}))
    with Engine(20, runtime=runtime, disk=disk) as alone:
        filled(alone)
        disk.records.add_erasures(store.records.erasures())
    with Engine(20, runtime=runtime, disk=disk) as alone:
        assert alone.serve(PLAIN) == 3
    assert start().serve(PLAIN) == 0


@pytest.mark.parametrize("fault", ["down", "stuck"])
def test_an_outage_that_ends_with_the_record_intact_costs_nothing(start, runtime, disk, store, fault):
    engine = filled(start())
    store.fault = fault
    runtime.sleep(30)
    assert not engine.tiers.erasures.is_current
    assert engine.serve(PLAIN) == 3
    store.fault = None
    runtime.sleep(1)
    assert engine.tiers.erasures.is_current
    assert not engine.tiers.erasures.latest.erases_anything


def test_a_flush_that_an_engine_watches_costs_no_host_anything(start, runtime, storage, store):
    filled(start(off := storage())).tiers.close()
    start()
    store.restart()
    runtime.sleep(1)
    assert not start(off).tiers.erasures.latest.erases_anything


def test_a_record_that_is_lost_unseen_costs_the_older_salted_entries_once(start, runtime, storage, store):
    disks = [storage(), storage()]
    for disk in disks:
        filled(start(disk)).tiers.close()
    store.restart()
    # A new host gives the store a new record, which must not pass for the old one.
    start(storage())
    first = start(disks[0])
    later = first.tiers.erasures.latest.tag_for(BOB.tenant)
    runtime.sleep(1)
    second = start(disks[1])
    runtime.sleep(1)
    assert later != BOB
    assert second.tiers.erasures.latest.tag_for(BOB.tenant) == later
    assert [tenants_in(disk) for disk in disks] == [{UNSALTED}] * 2
    assert second.serve(PLAIN) == 3


def test_a_damaged_record_is_a_lost_one(runtime, disk):
    filled(Engine(20, runtime=runtime, disk=disk)).tiers.close()
    disk.announce([ALICE.tenant])
    disk.blobs[Blob("erasures")] += b"?"
    assert Engine(20, runtime=runtime, disk=disk).tiers.erasures.latest.covers(ALICE)
    assert disk.records.erasures().covers(ALICE)


def test_a_store_that_comes_back_full_takes_a_pending_reset(start, runtime, store):
    engine = filled(start())
    store.fault, store.full_at = "down", len(store.entries)
    assert not engine.tiers.reset()
    store.fault = None
    engine.step_until(lambda: engine.tiers.secondary[1].is_usable)
    assert not store.entries


def test_an_outage_of_a_store_that_takes_no_mark_costs_the_salted_entries(start, runtime, store):
    store.fault = "full"
    known = start().tiers.erasures
    runtime.sleep(5)
    assert not known.latest.covers(BOB)
    store.fault = "down"
    runtime.sleep(5)
    store.fault = None
    runtime.sleep(1)
    assert known.latest.covers(BOB)


@pytest.mark.parametrize("fault", ["down", "full"])
def test_nothing_salted_is_written_until_the_store_has_a_mark(start, disk, store, fault):
    store.fault = fault
    filled(start())
    assert tenants_in(disk) == {UNSALTED}


def test_the_next_engine_ends_a_sweep_that_was_cut_short(start, runtime, disk, store):
    engine = filled(start())
    disk.fault, disk.faulty_calls = "down", {"scan"}
    store.announce([ALICE.tenant])
    runtime.sleep(1)
    engine.tiers.close()
    assert ALICE in tenants_in(disk)
    disk.fault = None
    start()
    runtime.sleep(1)
    assert tenants_in(disk) == {BOB, UNSALTED}
    assert not disk.records.due_sweep()


def test_the_host_is_erased_and_cleared_in_pieces_and_serves_meanwhile(runtime, monkeypatch):
    monkeypatch.setattr(host, "_SLOTS_FREED_PER_STEP", 1)
    engine = filled(Engine(9, runtime=runtime))
    work = engine.tiers.erase(Erasures({ALICE.tenant: 1}))
    next(work)
    assert len(engine.tiers.host) == 8
    assert engine.serve(B, tag=BOB) == 3
    list(work)
    assert len(engine.tiers.host) == 6
    assert engine.tiers.reset()
    assert [engine.serve(B, tag=BOB), *(engine.serve(chain("whole", 9)) for _ in range(2))] == [0, 0, 9]
    engine.settle()


def test_a_decode_instance_knows_an_erasure_that_came_after_the_prefill():
    ours, other = HandOff({"weights": "1" * 64}), HandOff({"weights": "2" * 64})
    promise = ours.promise(3, SeenErasures(10, 20))
    later = [SeenErasures(10, 20), SeenErasures(11, 20), SeenErasures(10, 21)]
    assert [ours.was_erased_since(promise, seen) for seen in later] == [False, True, True]
    assert [other.was_erased_since(promise, seen) for seen in later] == [False, True, False]
    assert not ours.was_erased_since(None, later[1])


def test_a_disk_of_the_last_release_is_trusted_and_its_erasure_holds(start, runtime, store, tmp_path):
    shutil.copytree(FIXTURES / "disk-v1-tags", tmp_path, dirs_exist_ok=True)
    disk, tenant = DiskStore(tmp_path), tenant_of("sälz")
    for _ in range(2):
        with start(disk) as engine:
            assert engine.tiers.erasures.latest.tag_for(tenant) == Tag(tenant, 1_800_000_000_000)
            assert engine.tiers.erasures.latest.tag_for(BOB.tenant) == BOB
    assert store.records.erasures().covers(Tag(tenant))
    stale = [one.header.identity for batch in disk.scan() for one in batch if Staleness(disk).is_stale(one)]
    assert stale == [identity(1, disk.epoch(NAMESPACE))]


def test_a_record_with_every_kind_of_row_opens_whole():
    record = Erasures.decode((FIXTURES / "erasures-v1").read_bytes())
    assert record.tag_for(tenant_of("sälz")).erased_at == 5000
    assert record.tag_for(BOB.tenant).erased_at == 4000
    assert record.tag_for(UNSALTED.tenant) == UNSALTED
    assert (record.reset_time(NAMESPACE), record.times[EVERY_MODEL], len(record.marks)) == (3000, 2000, 1)
