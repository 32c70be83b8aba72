"""Chosen orders of events, on the real scheduler and connector with a simulated clock, worker and disk."""

import random
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.storage import SimulatedStorage
from tests.e2e.scheduler.support import prompt
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec

each_hybrid = pytest.mark.parametrize("layout", ["hybrid", "hybrid-states-first"])


@pytest.fixture
def disk(runtime):
    return SimulatedStorage(runtime, random.Random(0))


@pytest.fixture
def start(runtime, disk):
    def start(num_blocks, num_slots=100, **options):
        return SimulatedEngine(runtime, num_blocks, num_slots, [TierSpec(DISK, disk)], **options)

    return start


def store(engine, *prompts):
    """Leave them in the tiers, and not on the device."""
    for tokens in prompts:
        engine.serve(tokens)
        engine.runtime.sleep(1)
    assert engine.scheduler.reset_prefix_cache()


def step_until(engine, condition):
    for _ in range(500):
        if condition():
            return
        engine.step()
    raise TimeoutError


def finish(engine, *requests):
    """Their hits, in blocks."""
    engine.drain(500)
    engine.runtime.sleep(1)
    assert not engine.leaks()
    return [engine.cached_tokens[request.request_id] // BLOCK for request in requests]


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("gap", range(4))
def test_restores_that_wait_for_a_full_pool_all_end_and_all_hit(start, policy, gap):
    on_disk, *in_host = prompts = [prompt(3) for _ in range(3)]
    store(start(8), on_disk)
    store(engine := start(8, policy=policy, lag=0.5), *in_host)
    requests = [engine.add(on_disk, 2)]
    for _ in range(gap):
        engine.step()
    requests += [engine.add(tokens, 2, priority=1) for tokens in prompts[1:]]
    assert finish(engine, *requests) == [3, 3, 3]


@each_hybrid
@pytest.mark.parametrize("xargs", [None, {"cache_store": 0}])
@pytest.mark.parametrize("extra", [-1, 0, 1, 5])
@pytest.mark.parametrize("chunk", [1, 2])
def test_a_hybrid_prompt_with_room_for_only_two_states_ends_when_its_chunks_overlap(start, layout, xargs, extra, chunk):
    engine = start(12, layout=layout, async_scheduling=True, max_num_batched_tokens=chunk * BLOCK)
    request = engine.add(prompt(0, extra=5 * BLOCK + extra), 4, xargs)
    assert finish(engine, request) == [0] and request.num_output_tokens == 4


@each_hybrid
def test_a_hybrid_prompt_that_nearly_fills_the_pool_is_restored(start, layout):
    store(engine := start(10, layout=layout), tokens := prompt(3, extra=5))
    assert finish(engine, engine.add(tokens)) == [3]


def test_a_restore_that_gets_no_room_lets_go_and_starts_as_any_other_request(start):
    store(engine := start(8), tokens := prompt(3))
    allocate = engine.scheduler.admission_gate._allocate_slots

    def refuse_restores(request, *args, **kwargs):
        is_restored = request.num_computed_tokens and not request.num_output_tokens
        return None if is_restored else allocate(request, *args, **kwargs)

    engine.scheduler.admission_gate._allocate_slots = refuse_restores
    assert finish(engine, engine.add(tokens, 2)) == [3]
    assert engine.copies.num_loaded == 3


@each_hybrid
def test_a_spare_block_that_is_hit_is_not_also_given_to_a_load(start, layout):
    engine, tokens = start(30, layout=layout, max_num_batched_tokens=BLOCK), prompt(4)
    store(engine, tokens)
    engine.serve(tokens[: 2 * BLOCK + 1])
    # Leave no blank block, and make the attention blocks of that hit the next to be reused.
    queue, group = engine.scheduler.retention_queue, engine.tiers.layout.attention_groups[0]
    for _ in range(2):
        engine.serve(prompt(3))
    blank = engine.pool.get_new_blocks(queue.num_blank_blocks)
    for block_hash in engine.block_hashes(tokens)[:2]:
        (block,) = engine.pool.get_cached_block(block_hash, [group])
        queue._make_spare(block)
    request = engine.add(tokens)
    step_until(engine, request.is_finished)
    engine.pool.free_blocks(blank)
    assert finish(engine, request) == [4]


def test_a_forced_reset_stores_no_block_that_another_request_has_since_filled(runtime):
    engine = SimulatedEngine(runtime, 9, 100, lag=1)
    request = engine.add(first := prompt(5), 4)
    step_until(engine, lambda: engine.copies.jobs)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    # While the first waits for its copies, this one takes its blocks.
    other = engine.add(prompt(8))
    step_until(engine, other.is_finished)
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    engine.copies.lag = 0
    finish(engine)
    assert engine.scheduler.reset_prefix_cache()
    assert finish(engine, engine.add(first)) == [5]


@pytest.mark.parametrize("state", ["loading", "loaded", "aborted"])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_forced_reset_succeeds_during_a_load(start, state, async_scheduling):
    store(engine := start(8, async_scheduling=async_scheduling), tokens := prompt(5))
    engine.copies.lag = state != "loaded"
    request = engine.add(tokens)
    step_until(engine, lambda: engine.is_loading or engine.scheduler.finished_recving_kv_req_ids)
    if state == "aborted":
        engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    # It takes the blocks that the load was filling.
    other = engine.add(prompt(7), 3)
    engine.step()
    engine.copies.lag = 0
    assert finish(engine, other, engine.add(tokens)) == [0, 5]
    assert request.is_finished()


@pytest.mark.parametrize("cause", ["reset", "reload"])
def test_on_a_busy_server_only_earlier_requests_are_suspended_and_that_shows(start, disk, cause, messages):
    engine, old, new = start(40), prompt(3), prompt(3)
    running = engine.add(old, 10 * BLOCK)
    step_until(engine, lambda: running.num_output_tokens > 5)
    if cause == "reset":
        engine.scheduler.reset_prefix_cache(reset_connector=True)
    else:
        engine.reload_weights(1)
    num_entries, requests = len(disk.entries), [engine.add(new), engine.add(old)]
    step_until(engine, lambda: len(disk.entries) == num_entries + 6)
    assert [engine.cached_tokens[request.request_id] for request in requests] == [0, 0]
    assert engine.tiers.metrics.values["suspended_requests"] == 1
    assert any("suspended for 1 request" in message for message in messages)

    finish(engine)
    assert "no longer suspended" in messages[-1]
    assert len(disk.entries) == num_entries + 6
    assert finish(engine, engine.add(running.all_token_ids)) == [3]


def test_an_external_reset_holds_for_an_engine_that_shares_the_disk(start, disk):
    first, second, tokens = start(40), start(40), prompt(4)
    assert [second.serve(tokens), second.serve(tokens)] == [0, 4 * BLOCK]
    running = second.add(tokens, 3 * BLOCK)
    step_until(second, lambda: running.num_output_tokens)
    assert first.scheduler.reset_prefix_cache(reset_connector=True)
    finish(second)
    assert finish(first, first.add(running.all_token_ids, xargs={"kv_transfer_params": {"max_offload_tokens": 0}})) == [
        0
    ]
    assert finish(second, second.add(tokens)) == [0]


def test_requests_that_wait_for_one_document_cost_no_lookup_and_read_it_once(start, disk):
    store(start(60), document := prompt(20, extra=0))
    engine, disk.fault, disk.faulty_calls = start(60), "stuck", {"read_into"}
    requests = [engine.add(document + prompt(0, extra=3)) for _ in range(30)]
    engine.step()
    with mock.patch.object(engine.manager, "get_computed_blocks", side_effect=AssertionError):
        for _ in range(20):
            engine.step()
    disk.fault = None
    assert finish(engine, *requests) == [20] * 30
    assert [disk.calls["contains"], disk.calls["read_into"], engine.copies.num_loaded] == [1, 20, 20]


def test_a_prefill_instance_whose_pool_runs_out_preempts_and_goes_on(start):
    engine = start(8, role="kv_producer")
    requests = [engine.add(prompt(3), 2 * BLOCK) for _ in range(2)]
    finish(engine)
    assert sum(request.num_preemptions for request in requests) > 0


@pytest.mark.parametrize("layout", ["dense", "hybrid"])
@pytest.mark.parametrize(("name", "num_hit"), [("max_offload_tokens", [2, 2]), ("max_load_tokens", [2, 4])])
def test_a_request_can_limit_what_it_stores_and_what_it_loads(start, layout, name, num_hit):
    engine, tokens = start(40, layout=layout, max_num_batched_tokens=BLOCK), prompt(4)
    limited, hits = {"kv_transfer_params": {name: 3 * BLOCK - 1}}, []
    for xargs in (limited, limited, None):
        hits += finish(engine, engine.add(tokens, xargs=xargs))
        assert engine.scheduler.reset_prefix_cache()
    assert hits == [0, *num_hit]


@pytest.mark.parametrize("limit", [-1, 1.5, True, "16", None], ids=repr)
def test_a_limit_that_is_no_number_of_tokens_limits_nothing(start, limit):
    engine, tokens = start(40), prompt(4)
    xargs = {"kv_transfer_params": dict.fromkeys(["max_offload_tokens", "max_load_tokens"], limit)}
    finish(engine, engine.add(tokens, xargs=xargs))
    assert engine.scheduler.reset_prefix_cache()
    assert finish(engine, engine.add(tokens, xargs=xargs)) == [4]


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(("offload_prompt_only", "num_hit"), [(False, 4), (True, 2)])
def test_offload_prompt_only_keeps_an_answer_out_of_the_tiers(start, async_scheduling, offload_prompt_only, num_hit):
    engine = start(40, async_scheduling=async_scheduling, offload_prompt_only=offload_prompt_only)
    # Its last step fills its fourth block.
    finish(engine, first := engine.add(prompt(2), 2 * BLOCK))
    assert engine.scheduler.reset_prefix_cache()
    assert finish(engine, engine.add(first.all_token_ids)) == [num_hit]


@pytest.mark.line("0.35")
def test_vllm_is_told_which_tier_each_loaded_token_came_from(start):
    store(start(20), tokens := prompt(5))
    store(engine := start(20), tokens[: 2 * BLOCK + 1])
    request, engine.copies.lag = engine.add(tokens), 1
    step_until(engine, lambda: engine.is_loading)
    engine.copies.lag = 0
    sources = engine.scheduler.connector.get_external_cache_hit_sources(request, 5 * BLOCK)
    assert {source.value: count for source, count in sources.items()} == {"host": 2 * BLOCK, "disk": 3 * BLOCK}
    assert finish(engine, request) == [5]


@each_hybrid
@pytest.mark.line("0.35")
@pytest.mark.parametrize(("num_blocks", "num_hit"), [(22, 0), (40, 1)], ids=["taken", "left alone"])
def test_an_answers_state_is_stored_only_if_no_other_request_has_taken_its_block(runtime, layout, num_blocks, num_hit):
    options = {"decode_reserve": 0}
    engine = SimulatedEngine(runtime, num_blocks, 100, layout=layout, num_drafts=2, options=options)
    first = engine.add(prompt(0, extra=5), BLOCK + 4)
    # The drafts have carried it past the end of a block, so its next step frees that block's state.
    step_until(engine, lambda: first.num_computed_tokens > BLOCK)
    finish(engine, first, engine.add(prompt(2, extra=0), 2))
    assert engine.scheduler.reset_prefix_cache()
    assert finish(engine, engine.add(first.all_token_ids)) == [num_hit]


@pytest.mark.line("0.30", "0.35")
@pytest.mark.parametrize(("is_preempted", "num_hit"), [(True, 1), (False, 2)])
def test_a_request_that_ends_while_preempted_stores_nothing_from_the_blocks_that_it_had(runtime, is_preempted, num_hit):
    options = {"decode_reserve": 0}
    engine = SimulatedEngine(runtime, 4 if is_preempted else 20, 100, async_scheduling=True, options=options)
    # In the step after the one that gives `last` its final token, `first` needs another block.
    first, last = engine.add(prompt(2, extra=-1), 8), engine.add(prompt(2, extra=-1), 2)
    finish(engine, first, last)
    assert last.num_preemptions == is_preempted
    assert engine.scheduler.reset_prefix_cache()
    assert finish(engine, engine.add(last.all_token_ids)) == [num_hit]
