"""Prefetches that compete for the host tier, on a simulated clock and disk."""

import random
from functools import partial

import pytest

from rigs.simulation.storage import SimulatedStorage
from tests.ut.kv_offload.support import Engine, chain


def disk_with(runtime, *chains, seed=0):
    disk = SimulatedStorage(runtime, random.Random(seed))
    with Engine(sum(map(len, chains)), runtime=runtime, disk=disk) as engine:
        for hashes in chains:
            engine.serve(hashes)
    return disk


@pytest.mark.parametrize("seed", range(25))
def test_blocks_that_a_request_lets_go_of_in_mid_read_are_hit_by_the_next(runtime, seed):
    hashes = chain("a", 30)
    engine = Engine(80, runtime=runtime, disk=(disk := disk_with(runtime, hashes, seed=seed)))
    first = engine.begin(hashes)
    engine.step_until(lambda: first.restore(hashes) or disk.calls["read_into"] > seed)
    first.finish()
    assert engine.serve(hashes, store=False) == 30
    engine.settle()


def test_a_request_whose_device_hit_changes_in_mid_read_still_hits(runtime):
    hashes = chain("a", 30)
    engine = Engine(80, runtime=runtime, disk=(disk := disk_with(runtime, hashes)))
    request = engine.begin(hashes)
    engine.step_until(lambda: request.restore(hashes[5:]) or disk.calls["read_into"] > 8)
    engine.step_until(partial(request.restore, hashes))
    assert engine.load(request) == 30


def test_many_queued_restores_leave_room_for_stores_and_all_hit(runtime):
    chains = [chain(number, 8) for number in range(20)]
    engine = Engine(64, runtime=runtime, disk=disk_with(runtime, *chains))
    requests = [engine.begin(hashes) for hashes in chains]
    for request, hashes in zip(requests, chains, strict=True):
        request.restore(hashes)
    engine.step_until(lambda: runtime.now() > 5)
    assert engine.tiers.host.num_pinned_slots == 32

    storing = engine.begin(new := chain("new", 32))
    storing.finish_store(keys := engine.start_store(storing, new))
    assert len(keys) == 32
    for request, hashes in zip(requests, chains, strict=True):
        engine.step_until(partial(request.restore, hashes))
        assert engine.load(request) == 8


def test_a_long_restore_among_a_stream_of_short_ones_waits_only_for_those_before_it(runtime):
    long, short = chain("long", 38), [chain(number, 4) for number in range(200)]
    engine = Engine(40, runtime=runtime, disk=disk_with(runtime, long, *short))
    waiting, served = {}, []
    for hashes in [*short[:5], long, *short[5:]]:
        waiting[engine.begin(hashes)] = hashes
        engine.step()
        for request, wanted in list(waiting.items()):
            if request.restore(wanted):
                served.append(engine.load(request))
                del waiting[request]
                request.finish()
    assert served.index(38) == 5
    assert set(served) == {4, 38}


def test_a_restore_that_waits_to_be_admitted_gives_way_to_a_higher_priority_and_then_hits(runtime):
    low, high = chain("low", 6), chain("high", 6)
    engine = Engine(8, runtime=runtime, disk=disk_with(runtime, low, high))
    patient = engine.begin(low, scheduling_priority=1)
    engine.step_until(partial(patient.restore, low))
    assert engine.serve(high, store=False) == 6
    engine.step_until(partial(patient.restore, low))
    assert engine.load(patient) == 6


def test_blocks_that_the_host_evicts_while_a_restore_is_queued_come_from_the_disk(runtime):
    first, queued = chain("first", 6), chain("queued", 6)
    engine = Engine(12, runtime=runtime, disk=disk_with(runtime, first))
    engine.serve(queued)
    engine.settle()
    holder, request = engine.begin(first), engine.begin(queued)
    engine.step_until(partial(holder.restore, first))
    assert not request.restore(queued)
    storing = engine.begin(flood := chain("flood", 6))
    storing.finish_store(engine.start_store(storing, flood))
    assert engine.load(holder) == 6
    engine.step_until(partial(request.restore, queued))
    assert engine.load(request) == 6
    assert engine.count("disk", "hits") == 12 * 16


def test_queued_writes_finish_while_the_engine_is_idle_and_pin_nothing(runtime):
    disk = SimulatedStorage(runtime, random.Random(0), seconds_per_call=0.1)
    engine = Engine(20, runtime=runtime, disk=disk)
    engine.serve(chain("a", 20))
    assert (len(disk.entries), engine.tiers.host.num_unpinned_slots) == (0, 20)
    runtime.sleep(10)
    assert len(disk.entries) == 20
