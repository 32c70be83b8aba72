"""Erasing a salt beside real schedulers and connectors, with a simulated clock, worker and disk."""

import random

import pytest

from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.storage import SimulatedStorage
from tests.e2e.scheduler.support import prompt
from vllm_ascend_cache.kv_offload.tier_specs import DISK, STORE, TierSpec
from vllm_ascend_cache.storage.tags import tenant_of

each_layout = pytest.mark.parametrize("layout", ["dense", "hybrid"])


@pytest.fixture
def disk(runtime):
    return SimulatedStorage(runtime, random.Random(0))


@pytest.fixture
def start(runtime, disk):
    return lambda **options: SimulatedEngine(runtime, 80, 80, [TierSpec(DISK, disk)], **options)


@pytest.fixture
def erase(runtime, disk):
    """It leaves the entries, as it would untagged ones."""

    def erase(salt):
        disk.announce([tenant_of(salt)])
        runtime.sleep(1)

    return erase


def hits(engine, tokens, salt):
    num_tokens = engine.serve(tokens, cache_salt=salt)
    engine.runtime.sleep(1)
    assert not engine.leaks()
    return num_tokens // BLOCK


@each_layout
def test_no_engine_hits_an_erased_salt_and_other_tenants_keep_their_hits(start, erase, layout):
    engines, salts = [start(layout=layout) for _ in range(2)], ["erased", "other", None]
    prompts = {engine: prompt(3) for engine in engines}
    for engine, tokens in prompts.items():
        assert [hits(engine, tokens, salt) for salt in salts * 2] == [0, 0, 0, 3, 3, 3]
    size = len(engines[0].tiers.host)
    for _ in range(2):
        erase("erased")
        for engine, tokens in prompts.items():
            assert [hits(engine, tokens, salt) for salt in salts * 2] == [0, 3, 3, 3, 3, 3]
            assert len(engine.tiers.host) == size
    assert hits(start(layout=layout), prompts[engines[0]], "erased") == 3
    erase("erased")
    assert hits(start(layout=layout), prompts[engines[1]], "erased") == 0


@each_layout
@pytest.mark.parametrize("num_steps", range(5))
def test_a_request_of_the_salt_finishes_and_its_blocks_are_not_kept(start, erase, disk, layout, num_steps):
    shared = prompt(3)
    hits(start(layout=layout), shared, "erased")
    engine = start(layout=layout, lag=0.5, async_scheduling=True)
    request = engine.add(shared + prompt(2), 3 * BLOCK, cache_salt="erased")
    for _ in range(2 * num_steps):
        engine.step()
    erase("erased")
    before = set(disk.entries)
    # States that it has already given back are like an ended request's blocks: out of reach, until they are evicted.
    given_back = {block.block_hash for block in engine.pool.blocks if not block.ref_cnt}
    engine.drain(500)
    engine.runtime.sleep(1)
    assert request.num_output_tokens == 3 * BLOCK and not engine.leaks()
    assert set(disk.entries) <= before and not len(engine.tiers.host)
    assert {block.block_hash for block in engine.pool.blocks} <= given_back
    assert hits(engine, request.prompt_token_ids, "erased") == 0


def test_a_store_that_restarts_gets_the_erasures_back(start, erase, disk):
    engine, tokens = start(), prompt(3)
    erase("erased")
    assert hits(engine, tokens, "erased") == 0
    erasures = disk.records.erasures().times
    disk.restart()
    engine.runtime.sleep(1)
    assert disk.records.erasures().times == erasures and hits(engine, tokens, "erased") == 3


def test_nothing_salted_is_cached_before_the_first_contact_with_the_store(runtime):
    (store := SimulatedStorage(runtime, random.Random(0))).fault = "down"
    engine, tokens = SimulatedEngine(runtime, 80, 80, [TierSpec(STORE, store)]), prompt(3)
    assert [engine.serve(tokens, cache_salt=salt) // BLOCK for salt in ("s", "s", None, None)] == [0, 0, 0, 3]
    store.fault = None
    runtime.sleep(1)
    assert [hits(engine, tokens, "s") for _ in range(2)] == [0, 3]


def test_a_request_that_waits_while_its_model_is_erased_is_not_kept(start, disk, runtime):
    engine = start()
    request = engine.add(prompt(3), 1)
    disk.announce(namespaces=[engine.tiers.scope.namespace])
    runtime.sleep(1)
    engine.drain()
    assert [hits(engine, request.prompt_token_ids, None) for _ in range(2)] == [0, 3]
    assert request.num_output_tokens == 1
