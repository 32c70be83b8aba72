"""An external reset holds for every engine that shares a tier, and nothing else passes for one."""

import random

import pytest

from rigs.simulation.storage import SimulatedStorage
from tests.ut.kv_offload.support import NAMESPACE, Engine, chain
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.epochs import reset_time_of

A, B = chain("a", 6), chain("b", 6)


@pytest.fixture
def storage(runtime):
    return lambda: SimulatedStorage(runtime, random.Random(0))


def test_the_other_engine_has_lost_its_host_by_the_time_that_the_reset_returns(tmp_path):
    with Engine(8, disk=DiskStore(tmp_path)) as first, Engine(8, disk=DiskStore(tmp_path)) as second:
        assert [second.serve(A), second.serve(A)] == [0, 6]
        assert first.tiers.reset()
        second.step_until(lambda: second.tiers.generation == 1, seconds=5)
        assert [second.serve(A), second.serve(A)] == [0, 6]
        second.settle()
        assert first.serve(A) == 6


def test_writes_that_were_queued_before_another_engines_reset_are_out_of_reach(runtime, storage):
    shared = storage()
    first, second = (Engine(20, runtime=runtime, disk=shared) for _ in range(2))
    shared.fault, shared.faulty_calls = "stuck", {"write"}
    second.serve(A)
    second.serve(B)
    assert first.tiers.reset()
    shared.fault = None
    runtime.sleep(5)
    assert shared.calls["write"] == 1 and not shared.entries
    assert [first.serve(A), first.serve(B)] == [0, 0]


@pytest.mark.parametrize("is_running", [True, False])
def test_a_reset_reaches_another_hosts_own_disk_through_the_store(runtime, storage, is_running):
    store, disk = storage(), storage()
    other = Engine(8, runtime=runtime, disk=disk, store=store)
    other.serve(A)
    other.settle()
    assert Engine(8, runtime=runtime, disk=disk).serve(A, store=False) == 6
    if not is_running:
        other.tiers.close()
    assert Engine(8, runtime=runtime, store=store).tiers.reset()
    other = other if is_running else Engine(8, runtime=runtime, disk=disk, store=store)
    assert other.serve(A, store=False) == 0
    runtime.sleep(1)
    assert Engine(8, runtime=runtime, disk=disk).serve(A, store=False) == 0


@pytest.mark.parametrize("was_reset", [False, True])
def test_a_store_that_restarts_empty_costs_the_other_tiers_nothing(runtime, storage, was_reset):
    store, disk = storage(), storage()
    engine = Engine(6, runtime=runtime, disk=disk, store=store)
    assert not was_reset or engine.tiers.reset()
    for hashes in (A, B):
        engine.serve(hashes)
        engine.settle()
    store.restart()
    runtime.sleep(1)
    assert [engine.serve(B), engine.serve(A)] == [6, 6]
    assert engine.tiers.generation == was_reset


def test_resets_that_cross_come_to_rest_and_a_slow_clock_still_resets(runtime, storage):
    store, disks = storage(), [storage(), storage()]
    store.records.renew_epoch(NAMESPACE, round(1000 * runtime.unix_time()) + 10**9)
    engines = [Engine(8, runtime=runtime, disk=disk, store=store) for disk in disks]
    for engine in engines:
        engine.serve(A)
        engine.settle()
    assert all(engine.tiers.reset() for engine in engines)
    for _ in range(1000):
        for engine in engines:
            engine.step()
    assert len({reset_time_of(one.epochs[NAMESPACE]) for one in (store, *disks)}) == 1
    assert max(one.calls["update epoch"] for one in (store, *disks)) < 5
    assert engines[0].serve(A) == 0
    engines[0].settle()
    assert engines[1].serve(A) == 6
