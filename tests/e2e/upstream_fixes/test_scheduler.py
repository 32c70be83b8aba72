"""Each bug of the scheduler, with our fix and without. When a stock case fails, our fix can go."""

import itertools
import random
from contextlib import nullcontext
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request, RequestStatus

from rigs.scheduler import SAMPLED_TOKEN, Rig
from rigs.simulation.engine import SimulatedEngine
from rigs.simulation.storage import SimulatedStorage
from rigs.simulation.worker import WrongKV
from tests.e2e.connector.test_restores import finish, step_until, store
from tests.e2e.scheduler.support import BLOCK, CheckedRig, prompt, without_fix
from vllm_ascend_cache.adapters.scheduler.restores import Restores
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec
from vllm_ascend_cache.upstream import compat

ours_and_stock = pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])


def hangs_if(stock):
    return pytest.raises(TimeoutError) if stock else nullcontext()


def engine_with_tiers(fix, stock, runtime, num_blocks, specs=(), **options):
    """Stock cannot run our connector, so its case is our scheduler without that one fix."""
    with without_fix(fix) if stock else nullcontext():
        return SimulatedEngine(runtime, num_blocks, 100, specs, **options)


@ours_and_stock
def test_uncomputed_blocks(stock):
    """A long prompt gets its next chunk, and then a more urgent request needs a block in the same step."""
    setup = dict(policy="priority", long_prefill_token_threshold=2 * BLOCK, options={"decode_reserve": 0})
    rig = CheckedRig(9, stock=stock, **setup)
    victim = rig.add(prompt(6), priority=1)
    # 0.35 does not chunk a prompt that is alone.
    rig.add(prompt(0))
    rig.step()
    rig.add(prompt(1, extra=0), 2)
    rig.add(prompt(1, extra=0), 2)
    with pytest.raises(AssertionError, match="not its own") if stock else nullcontext():
        rig.drain()
    assert victim.num_preemptions == 1


def hybrid_with_units(fix, stock, runtime, num_blocks=100, **options):
    """Only the simulated worker checks states."""
    return engine_with_tiers(fix, stock, runtime, num_blocks, layout="hybrid", hash_block_size=BLOCK // 2, **options)


@ours_and_stock
@pytest.mark.line("0.30")
def test_partial_states_that_are_overwritten(stock, runtime):
    engine = hybrid_with_units("partial_states", stock, runtime, async_scheduling=True)
    engine.serve(first := prompt(0, extra=BLOCK // 2), 2)
    # These were cached first. Once they are evicted, no other block may stand for the prompt.
    copies = engine.pool.get_cached_block(engine.block_hashes(first)[0], [1, 2, 3])
    engine.manager.evict_blocks({block.block_id for block in copies})
    with pytest.raises(WrongKV) if stock else nullcontext():
        assert engine.serve(first + prompt(1)) == 0


@ours_and_stock
@pytest.mark.line("0.30")
def test_partial_states_with_no_room(stock, runtime):
    engine = hybrid_with_units("partial_states", stock, runtime, 14, max_num_batched_tokens=2 * BLOCK)
    request = engine.add(prompt(7, extra=BLOCK // 2 + 1))
    with hangs_if(stock):
        engine.drain(500)
    assert request.num_output_tokens == (not stock)


@ours_and_stock
@pytest.mark.line("0.30", "0.35")
def test_early_block_copy(stock):
    """A state is left without its attention block. One request computes that block, and another hits both."""
    rig = CheckedRig(100, stock=stock, layout="hybrid", hash_block_size=BLOCK // 2)
    rig.serve(first := prompt(0, extra=BLOCK // 2 + 1))
    (attention,) = rig.pool.get_cached_block(rig.block_hashes(first)[0], [0])
    rig.manager.evict_blocks({attention.block_id})
    rig.forget(attention.block_id)
    shared = first + prompt(0, extra=BLOCK // 2 - 1)
    rig.add(shared + prompt(1))
    second = rig.add(shared + prompt(1))
    with pytest.raises(AssertionError, match="not its own") if stock else nullcontext():
        rig.drain()
        assert rig.cached_tokens[second.request_id] >= BLOCK // 2


@ours_and_stock
def test_oversized_request(stock):
    rig = CheckedRig(4, stock=stock)
    _, behind = rig.add(prompt(4)), rig.add(prompt(1), 2)
    with hangs_if(stock):
        rig.drain(200)
    assert behind.is_finished() != stock


@ours_and_stock
@pytest.mark.line("0.30", "0.35")
def test_self_preemption(stock):
    rig = CheckedRig(12, stock=stock, layout="hybrid", async_scheduling=True, max_num_batched_tokens=BLOCK)
    request = rig.add(prompt(5), 4, cache_salt="salt")
    request.prefix_cache_hit_limit, request.skip_reading_prefix_cache = 0, True
    with hangs_if(stock):
        rig.drain(300)
    assert (request.num_preemptions > 10) == stock


@ours_and_stock
@pytest.mark.line("0.30", "0.35")
def test_draft_padding(stock):
    """tests/e2e/connector/test_hybrid.py has the logits."""
    rig = Rig(60, stock=stock, layout="hybrid", block_size=BLOCK, num_drafts=2)
    decoding = rig.add(prompt(0, extra=3), 40)
    while decoding.num_output_tokens < 2:
        rig.step()
    request = rig.add(prompt(0, extra=1))
    assert rig.step().num_scheduled_tokens[request.request_id] == (3 if stock else 1)


@ours_and_stock
@pytest.mark.line("0.30")
def test_chunks_with_a_connector(stock, runtime):
    options = dict(layout="hybrid", max_num_batched_tokens=BLOCK + 5)
    rig = CheckedRig(60, connector=True, stock=True, **options) if stock else SimulatedEngine(runtime, 60, 9, **options)
    request = rig.add(prompt(4))
    for _ in range(2):
        rig.step()
    assert request.num_computed_tokens == 2 * BLOCK + 5 * stock


@ours_and_stock
@pytest.mark.line("0.23")
def test_unaligned_chunk(stock):
    rig = CheckedRig(60, layout="hybrid", num_drafts=1, stock=stock, max_num_batched_tokens=3 * BLOCK)
    # With drafts, the last two blocks of a prompt are not aligned. The first request leaves half a block's budget.
    rig.add(prompt(0, extra=BLOCK + 4))
    rig.add(prompt(0, extra=BLOCK + 4))
    request = rig.add(prompt(1, extra=BLOCK - 1))
    ends = []
    while not request.is_finished():
        rig.step()
        ends.append(request.num_computed_tokens)
    assert ends[0] == BLOCK // 2
    assert (BLOCK in ends) != stock


@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=pytest.mark.line("0.23"))], ids=["ours", "stock"])
@pytest.mark.parametrize("num_drafts", [0, 2])
def test_chunk_before_media(stock, num_drafts):
    options = dict(encoder_tokens=2 * BLOCK, max_num_batched_tokens=2 * BLOCK, num_drafts=num_drafts)
    rig = CheckedRig(90, stock=stock, layout="hybrid", **options)
    places = PlaceholderRange(3, BLOCK + 8), PlaceholderRange(BLOCK + 13, BLOCK + 8)
    request = rig.add(prompt(5), mm_features=[MultiModalFeatureSpec({}, "image", repr(one), one) for one in places])
    with hangs_if(stock):
        rig.drain(100)
    assert request.is_finished() != stock


def with_media(rig, name, offset, gap, lengths):
    starts = itertools.accumulate((length + gap for length in lengths), initial=offset)
    places = list(map(PlaceholderRange, starts, lengths))
    return rig.add(prompt(8), mm_features=[MultiModalFeatureSpec({}, "video", f"{name} {one}", one) for one in places])


@pytest.mark.line("0.23", "0.30")
def test_adjacent_media_hang_on_stock():
    rig = Rig(90, stock=True, block_size=BLOCK, num_drafts=2, encoder_tokens=2 * BLOCK)
    with_media(rig, "only", offset=3, gap=0, lengths=[BLOCK + 8] * 2)
    with pytest.raises(TimeoutError):
        rig.drain(100)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("layout", ["dense", "hybrid"])
def test_adjacent_media(layout, async_scheduling):
    """The cache is overfilled by one item at most, and ends with the size that it had."""
    size = 2 * BLOCK
    options = dict(encoder_tokens=size, max_num_batched_tokens=3 * BLOCK, async_scheduling=async_scheduling)
    rig = CheckedRig(200, layout=layout, num_drafts=2, **options)
    cache, kinds = rig.scheduler.encoder_cache_manager, [[BLOCK + 8] * 3, [size, 2, size], [BLOCK - 1, size, BLOCK]]
    for case in itertools.product([0, 3, BLOCK - 8], [0, 1, 2], kinds):
        requests = [with_media(rig, (number, case), *case) for number in range(3)]
        for _ in range(200):
            rig.step()
            assert cache.num_freeable_slots >= -size - 2, case
            if not rig.is_busy:
                break
        assert all(request.is_finished() for request in requests), case
        assert cache.num_freeable_slots == size == cache.num_free_slots + sum(cache.freeable.values()), case


@pytest.mark.parametrize(
    "stock", [False, pytest.param(True, marks=pytest.mark.line("0.23", "0.30"))], ids=["ours", "stock"]
)
def test_pooling_at_full_length(stock):
    rig = Rig(
        20, stock=stock, pooling=True, block_size=BLOCK, max_model_len=4 * BLOCK, max_num_batched_tokens=BLOCK + 5
    )
    request = rig.add(prompt(4, extra=0))
    with hangs_if(stock):
        rig.drain(100)
    assert request.num_computed_tokens == 4 * BLOCK - stock


@ours_and_stock
@pytest.mark.line("0.23")
def test_ended_while_skipped(stock):
    """Its connector has no answer yet when it comes back. An adapter that finds no free slot does the same."""
    rig = CheckedRig(20, stock=stock, connector=True, pooling=True, async_scheduling=True)
    rig.scheduler.connector.get_num_new_matched_tokens = lookup = mock.Mock(return_value=(0, False))
    request = rig.add(prompt(1))
    rig.step()
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
    lookup.return_value = None, False
    rig.step()
    assert request.is_finished()
    lookup.return_value = 0, False
    with pytest.raises(RuntimeError, match="Invalid request status") if stock else nullcontext():
        rig.scheduler.schedule()


@ours_and_stock
@pytest.mark.line("0.23")
def test_reset_drops_tokens(stock):
    rig = Rig(60, stock=stock, block_size=BLOCK, num_drafts=2, async_scheduling=True)
    request = rig.add(prompt(1), 100)
    for _ in range(4):
        rig.step()
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
    rig.settle()
    num_tokens = request.num_output_tokens
    rig.step()
    rig.settle()
    assert request.num_output_tokens == num_tokens + (not stock)


@ours_and_stock
@pytest.mark.line("0.23")
def test_grammar_before_min_tokens(stock):
    """The model gives a stop token at once, as it does when the grammar allows nothing else."""
    rig = Rig(20, stock=stock, block_size=BLOCK)
    params = SamplingParams(min_tokens=3, max_tokens=9, stop_token_ids=[SAMPLED_TOKEN])
    request = Request("0", prompt(0), params, None, block_hasher=rig._hasher)
    with mock.patch.object(Request, "use_structured_output", True):
        rig.scheduler.add_request(request)
    rig.drain()
    assert request.num_output_tokens == (3 if stock else 1)


@ours_and_stock
@pytest.mark.line("0.23", "0.30")
def test_state_overcount(stock):
    """Four blocks of attention, and for each of three groups the loaded state and the next one."""
    rig = CheckedRig(10, stock=stock, connector=True, layout="hybrid")
    request = rig.add(prompt(3, extra=5), xargs={"stored": 3 * BLOCK})
    with hangs_if(stock):
        rig.drain(100)
    assert request.num_output_tokens == (not stock)


@ours_and_stock
@pytest.mark.line("0.23", "0.30")
def test_stale_session_hash(stock):
    rig, head = Rig(20, stock=stock, block_size=BLOCK), prompt(0, extra=BLOCK - 1)
    session = rig.add(head, resumable=True)
    rig.step()
    dropped = session.all_token_ids[-1]
    rig.scheduler.add_request(Request(session.request_id, [8, 9], SamplingParams(max_tokens=1), None, resumable=True))
    rig.step()
    assert session.all_token_ids[BLOCK - 1] == 8
    other = Request("other", [*head, dropped, 1], SamplingParams(), None, block_hasher=rig._hasher)
    assert rig.manager.get_computed_blocks(other)[1] == (BLOCK if stock else 0)


@ours_and_stock
@pytest.mark.line("0.23")
def test_load_takes_a_hit(stock, runtime):
    options = dict(layout="hybrid-states-first", max_num_batched_tokens=BLOCK, lag=0)
    engine, tokens = engine_with_tiers("load_takes_a_hit", stock, runtime, 30, **options), prompt(4)
    store(engine, tokens)
    engine.serve(tokens[: 2 * BLOCK + 1])
    # Leave no blank block, and make the attention blocks of that hit the next to be reused.
    queue, group = engine.scheduler.retention_queue, engine.tiers.layout.attention_groups[0]
    for _ in range(2):
        engine.serve(prompt(3))
    engine.pool.get_new_blocks(queue.num_blank_blocks)
    queue._spare.clear()
    for block_hash in engine.block_hashes(tokens)[:2]:
        queue._make_spare(*engine.pool.get_cached_block(block_hash, [group]))
    request = engine.add(tokens)
    step_until(engine, lambda: request.status is RequestStatus.WAITING_FOR_REMOTE_KVS)
    blocks = [block for table in engine.manager.get_block_ids(request.request_id) for block in table if block]
    assert (len(set(blocks)) < len(blocks)) == stock


@ours_and_stock
@pytest.mark.line("0.23")
def test_prefill_never_preempts(stock, runtime):
    engine = engine_with_tiers("prefill_never_preempts", stock, runtime, 8, role="kv_producer")
    requests = [engine.add(prompt(3), 2 * BLOCK) for _ in range(2)]
    with hangs_if(stock):
        finish(engine)
    assert any(request.num_preemptions for request in requests) != stock


@ours_and_stock
@pytest.mark.line("0.23", "0.30")
def test_loaded_request_waits(stock, runtime):
    """The first request's prefix comes from the disk, so the second is loaded before it and leaves it no room."""
    disk = [TierSpec(DISK, SimulatedStorage(runtime, random.Random(0)))]
    on_disk, in_host = prompt(4), prompt(4)
    store(SimulatedEngine(runtime, 8, 100, disk), on_disk)
    # The planner, where it is on, comes to a loaded request first.
    with mock.patch.object(compat, "has_an_order_of_its_own", return_value=True):
        store(engine := engine_with_tiers("loaded_request_waits", stock, runtime, 8, disk), in_host)
    engine.copies.lag = 1
    requests = [engine.add(on_disk, 2), engine.add(in_host, 2)]
    for _ in range(10):
        engine.step()
    engine.copies.lag = 0
    # Our last resort would end the hang, at the price of the restore.
    with mock.patch.object(Restores, "_end_stall"), hangs_if(stock):
        assert finish(engine, *requests) == [4, 4]
