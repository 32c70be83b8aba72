"""Each cause of a miss, provoked in the real scheduler."""

import random

import pytest
from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from rigs.scheduler import Rig
from rigs.simulation.engine import SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.storage import SimulatedStorage
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec

BLOCK = 128


def text(seed, length):
    return random.Random(seed).choices(range(100, 999), k=length)


def causes(rig, *args, **kwargs):
    """Of one request's misses."""
    before = rig.scheduler.misses.tokens
    num_hit = rig.serve(*args, **kwargs)
    after = rig.scheduler.misses.tokens
    assert sum(after) - sum(before) + num_hit == len(args[0])
    return {cause: now - then for cause, then, now in zip(after._fields, before, after, strict=True) if now != then}


def test_new_text_also_after_a_shared_system_prompt():
    rig, rules = Rig(100), text("rules", 300)
    assert causes(rig, rules + text(1, 900)) == {"new": 1200}
    assert causes(rig, rules + text(2, 900)) == {"new": 1200 - 2 * BLOCK}


def test_the_last_block_of_the_turn_before():
    rig, first = Rig(100), text(1, 4 * BLOCK + 50)
    rig.serve(first)
    assert causes(rig, first) == {"partial_block": 50}
    assert causes(rig, first + text(2, 300)) == {"partial_block": 50, "new": 300}
    assert causes(rig, first[: 4 * BLOCK]) == {"partial_block": BLOCK}


@pytest.mark.parametrize("policy", ["default", "lru"])
@pytest.mark.parametrize(("place", "instead"), [(3, [7]), (3, [7, 7, 7]), (700, [])], ids=str)
def test_a_conversation_whose_earlier_text_has_changed(policy, place, instead):
    rig, first = Rig(100, options={"retention_policy": policy}), text(1, 2000)
    rig.serve(first)
    found = causes(rig, first[:place] + instead + first[place + 1 :] + text(2, 500))
    assert found.keys() == {"changed", "new"}
    assert found["changed"] == pytest.approx(2000 - place // BLOCK * BLOCK, abs=150)


def test_text_is_not_known_across_salts_or_from_a_private_request():
    rig = Rig(100)
    rig.serve(text(1, 1000), cache_salt="a")
    assert causes(rig, text(1, 1000), cache_salt="b") == {"new": 1000}
    assert causes(rig, text(2, 1000), 1, {"cache_store": 0}) == {"options": 1000}
    assert causes(rig, [7, *text(2, 1000)]) == {"new": 1001}


def test_evicted():
    rig, first = Rig(10, options={"retention_policy": "lru"}), text(1, 8 * BLOCK + 5)
    rig.serve(first)
    rig.serve(text(2, 9 * BLOCK + 5))
    assert causes(rig, first) == {"evicted": 8 * BLOCK, "partial_block": 5}


def test_a_hybrid_prefix_with_no_state():
    rig, shared = Rig(200, layout="hybrid"), text(1, 3 * BLOCK)
    rig.serve(shared + text(2, 9 * BLOCK))
    assert causes(rig, shared + text(3, 200)) == {"no_state": 3 * BLOCK, "new": 200}
    assert causes(rig, shared + text(4, 200)) == {"new": 200}


def test_the_requests_own_options():
    rig, first = Rig(100), text(1, 4 * BLOCK + 5)
    rig.serve(first)
    assert causes(rig, first, 1, {"cache_from": "host"}) == {"options": 4 * BLOCK, "partial_block": 5}
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    rig.scheduler.add_request(Request("scored", first, params, None, block_hasher=rig._hasher))
    rig.drain()
    assert rig.scheduler.misses.tokens.options == 8 * BLOCK


@pytest.mark.parametrize("fault", [None, "down", "stuck"])
def test_a_tier_that_is_down_or_late(fault):
    runtime = SimulatedRuntime()
    storage, prompt = SimulatedStorage(runtime, random.Random(0)), text(1, 8 * 16 + 1)
    first, second = (SimulatedEngine(runtime, 50, 100, [TierSpec(DISK, storage)]) for _ in "12")
    first.serve(prompt)
    runtime.sleep(1)
    storage.fault = fault
    assert causes(second, prompt) == {"new": 1} | ({"tier_down": 8 * 16} if fault else {})
    storage.fault = None
    runtime.stop()


def test_a_request_that_ends_before_its_first_token_does_not_count():
    rig = Rig(100, max_num_batched_tokens=BLOCK)
    request = rig.add(text(1, 1000))
    rig.step()
    rig.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    assert causes(rig, text(2, 10)) == {"new": 10}
    assert not rig.scheduler.misses._started
