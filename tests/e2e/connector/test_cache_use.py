"""`cache_from` and `cache_store`, on the real scheduler and connector with a simulated worker, disk and store."""

import random

import pytest

from rigs.scheduler import Rig
from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.storage import SimulatedStorage
from tests.e2e.scheduler.support import prompt
from vllm_ascend_cache.kv_offload.tier_specs import DISK, STORE, TierSpec
from vllm_ascend_cache.request_options import CACHES

each_layout = pytest.mark.parametrize("layout", ["dense", "hybrid"])


@pytest.fixture
def storage(runtime):
    return {name: SimulatedStorage(runtime, random.Random(0)) for name in (DISK, STORE)}


@pytest.fixture
def start(runtime, storage):
    return lambda **options: SimulatedEngine(runtime, 60, 60, [TierSpec(*one) for one in storage.items()], **options)


def hits(engine, tokens, nearest="device", **options):
    """In blocks, for the caches that had any."""
    request = engine.add(tokens, 2, {"cache_from": nearest, **options})
    engine.drain(500)
    engine.runtime.sleep(1)
    report = engine.kv_transfer_params[request.request_id]["ascend_cache_hits"]
    assert tuple(report) == CACHES
    assert sum(report.values()) == engine.cached_tokens[request.request_id]
    assert not engine.leaks()
    return {name: count // BLOCK for name, count in report.items() if count}


@each_layout
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_request_hits_the_cache_that_it_names_and_the_nearer_ones_keep_their_blocks(start, layout, async_scheduling):
    engine, tokens = start(layout=layout, async_scheduling=async_scheduling), prompt(3)
    assert hits(engine, tokens) == {}
    for name in (*CACHES, *reversed(CACHES)):
        assert hits(engine, tokens, name) == {name: 3}


def test_a_named_tier_that_lacks_the_blocks_gives_way_to_a_farther_one_and_then_to_computing(start, storage):
    engine, tokens = start(), prompt(3)
    hits(engine, tokens)
    storage[DISK].entries.clear()
    assert hits(engine, tokens, DISK) == {STORE: 3}
    storage[STORE].entries.clear()
    assert hits(engine, tokens, STORE) == {}
    assert hits(engine, tokens, "host") == {"host": 3}


def test_a_read_that_fails_spoils_no_block_of_the_host_tier(start, storage):
    engine, tokens = start(), prompt(3)
    hits(engine, tokens)
    storage[STORE].fault, storage[STORE].faulty_calls = "down", {"read_into"}
    assert hits(engine, tokens, STORE) == {}
    assert hits(engine, tokens, "host") == {"host": 3}


@each_layout
def test_a_request_that_stores_nothing_still_hits(start, storage, layout):
    engine, shared = start(layout=layout), prompt(3)
    hits(engine, shared)
    before = len(engine.tiers.host), [set(one.entries) for one in storage.values()]
    private = shared[: 3 * BLOCK] + prompt(2)
    assert hits(engine, private, cache_store=0) == {"device": 3}
    assert engine.scheduler.reset_prefix_cache()
    assert hits(engine, private, cache_store=0) == {"host": 3}
    assert (len(engine.tiers.host), [set(one.entries) for one in storage.values()]) == before
    assert sum(hits(engine, private).values()) == 3
    assert hits(engine, private) == {"device": 5}


def test_without_tiers_the_report_has_the_device_alone():
    rig, tokens = Rig(20, block_size=BLOCK), prompt(3)
    reports = []
    for options in ({"cache_store": 0}, {}, {}, {"cache_from": DISK}):
        request = rig.add(tokens, 2, {"cache_from": "device"} | options)
        rig.drain()
        reports.append(rig.kv_transfer_params[request.request_id])
    assert reports == [{"ascend_cache_hits": {"device": blocks * BLOCK}} for blocks in (0, 0, 3, 0)]
