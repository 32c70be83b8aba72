"""The decode reserve, in the real scheduler."""

import random

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import RequestStatus

from tests.e2e.scheduler.support import BLOCK, CheckedRig, prompt, stats
from vllm_ascend_cache.scheduling.order import TOKENS_PER_STEP, TOKENS_TO_WAIT_PER_TOKEN

LONG = 50 * BLOCK
MODES = {
    "plain": {},
    "async": dict(async_scheduling=True),
    "chunked": dict(long_prefill_token_threshold=BLOCK),
    "mtp": dict(num_drafts=3),
    "async-mtp": dict(num_drafts=3, async_scheduling=True),
    "priority": dict(policy="priority"),
    "no-caching": dict(prefix_caching=False),
    "hybrid": dict(layout="hybrid"),
    "window": dict(layout="window"),
    "connector-async": dict(connector=True, async_scheduling=True),
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def preemptions(requests):
    return sum(request.num_preemptions for request in requests)


def started(rig, *args, **kwargs):
    request = rig.add(*args, **kwargs)
    rig.step()
    return request.status == RequestStatus.RUNNING


@each_mode
def test_requests_that_end_within_the_reserve_are_never_preempted(mode):
    def run(stock):
        rig, rng = CheckedRig(24 if "layout" not in mode else 60, stock=stock, **mode), random.Random(0)
        requests = [
            rig.add(prompt(rng.randrange(4), rng.randrange(1, BLOCK)), 2 * BLOCK, priority=rng.randrange(3))
            for _ in range(40)
        ]
        rig.drain()
        assert all(request.num_output_tokens == 2 * BLOCK for request in requests)
        return preemptions(requests)

    assert run(stock=True) > 0
    assert run(stock=False) == 0


@each_mode
@pytest.mark.parametrize("order", ["arrival", "work"])
def test_a_request_that_fits_the_pool_alone_always_starts(mode, order):
    """Its prompt leaves no room for a reserve, and short requests keep arriving behind it."""
    num_blocks = 20 + {"hybrid": 9, "window": 20}.get(mode.get("layout"), 0)
    rig = CheckedRig(num_blocks, max_model_len=40 * BLOCK, options={"prefill_order": order}, **mode)
    rig.add(prompt(1), 8)
    large = rig.add(prompt(19), LONG)
    steps_to_deadline = TOKENS_TO_WAIT_PER_TOKEN * large.num_tokens // TOKENS_PER_STEP if order == "work" else 0
    for _ in range(steps_to_deadline + 60):
        if not large.num_output_tokens:
            rig.add(prompt(1), 8)
            rig.step()
    assert large.num_output_tokens > 0


@pytest.mark.parametrize("chunk", [0, BLOCK])
def test_a_long_prompt_waits_for_a_nearly_full_pool_and_nobody_is_preempted(chunk):
    def run(stock):
        rig = CheckedRig(40, stock=stock, long_prefill_token_threshold=chunk)
        requests = [rig.add(prompt(8), 2 * BLOCK) for _ in range(3)] + [rig.add(prompt(6), 2 * BLOCK)]
        while not all(request.num_output_tokens for request in requests):
            rig.step()
        assert rig.manager.usage == 34 / 40
        requests.append(rig.add(prompt(5), 2 * BLOCK))
        rig.drain()
        return preemptions(requests)

    assert run(stock=True) > 0
    assert run(stock=False) == 0


@pytest.mark.parametrize(("num_blocks", "starts"), [(12, True), (11, False)])
def test_the_default_reserve_is_two_blocks_for_each_request(num_blocks, starts):
    rig = CheckedRig(num_blocks)
    assert started(rig, prompt(3), LONG)
    assert started(rig, prompt(3), LONG) == starts


@pytest.mark.parametrize(("max_tokens", "starts"), [(BLOCK, True), (BLOCK + 1, False)])
def test_only_what_a_request_can_still_generate_is_reserved(max_tokens, starts):
    rig = CheckedRig(8)
    assert started(rig, prompt(3), BLOCK)
    assert started(rig, prompt(3), max_tokens) == starts


def test_nothing_is_reserved_beyond_the_model_length():
    rig = CheckedRig(8, max_model_len=4 * BLOCK)
    assert started(rig, prompt(3), LONG)
    assert started(rig, prompt(3), LONG)


def test_the_rest_of_a_chunked_prompt_is_reserved():
    rig = CheckedRig(15, long_prefill_token_threshold=BLOCK)
    # 0.35 does not chunk a prompt that is alone.
    rig.add(prompt(0))
    assert started(rig, prompt(7))
    assert stats(rig).running == 1
    assert stats(rig).reserved == 7
    assert not started(rig, prompt(7))


def test_a_shared_prefix_is_counted_once():
    rig, shared = CheckedRig(16), prompt(10, extra=0)
    assert started(rig, [*shared, 1], LONG)
    assert started(rig, [*shared, 2], LONG)


@pytest.mark.parametrize(
    ("setup", "starts"),
    [
        (dict(options={"decode_reserve": 0}), True),
        (dict(scheduler_reserve_full_isl=False), True),
        (dict(scheduler_reserve_full_isl=False, options={"decode_reserve": BLOCK}), False),
        (dict(options={"decode_reserve": 10**30}), False),
    ],
)
def test_the_operator_sets_the_reserve(setup, starts):
    rig = CheckedRig(8, **setup)
    assert started(rig, prompt(3), LONG)
    assert started(rig, prompt(3), LONG) == starts
    assert ("decode reserve" in rig.active) != starts


def test_each_deferred_request_is_counted_once_with_its_reason():
    def deferrals(num_blocks, **options):
        rig = CheckedRig(num_blocks, **options)
        rig.add(prompt(3), 2 * BLOCK)
        rig.add(prompt(3), 2 * BLOCK)
        rig.drain()
        return stats(rig).deferred_for_slots, stats(rig).deferred_for_blocks, stats(rig).deferred_for_reserve

    assert deferrals(20) == (0, 0, 0)
    assert deferrals(20, max_num_seqs=1) == (1, 0, 0)
    assert deferrals(7) == (0, 1, 0)
    assert deferrals(9) == (0, 0, 1)


def test_a_refused_request_holds_no_encoder_cache_and_starts_later():
    rig = CheckedRig(9)
    rig.scheduler.encoder_cache_manager = encoder_cache = EncoderCacheManager(2 * BLOCK)
    rig.scheduler.max_num_encoder_input_tokens = 2 * BLOCK
    image = MultiModalFeatureSpec(
        data={}, modality="image", identifier="image", mm_position=PlaceholderRange(offset=1, length=2 * BLOCK)
    )
    first, second = (rig.add(prompt(3), 2 * BLOCK, mm_features=[image]) for _ in range(2))
    assert list(rig.step().scheduled_encoder_inputs) == [first.request_id]
    rig.step()
    assert stats(rig).deferred_for_reserve == 1
    assert encoder_cache.num_freeable_slots == 2 * BLOCK
    rig.drain()
    assert second.num_output_tokens == 2 * BLOCK
    assert preemptions([first, second]) == 0


def test_a_refused_host_hit_takes_no_block():
    rig = CheckedRig(9, connector=True)
    assert started(rig, prompt(3), 2 * BLOCK)
    hit = rig.add(prompt(3), 2 * BLOCK, {"stored": 3 * BLOCK})
    rig.step()
    assert (stats(rig).deferred_for_reserve, stats(rig).running) == (1, 4)
    rig.drain()
    assert rig.cached_tokens[hit.request_id] == 3 * BLOCK
    assert stats(rig).running == 0


def test_a_request_keeps_its_reserve_while_it_loads():
    rig = CheckedRig(12, connector=True)
    assert started(rig, prompt(1), 2 * BLOCK)
    loading = rig.add(prompt(3), 2 * BLOCK, {"stored": 3 * BLOCK})
    rig.step()
    assert not started(rig, prompt(3), 2 * BLOCK)
    assert loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("limit", [dict(num_blocks=12), dict(num_blocks=100, max_num_seqs=2)], ids=["pool", "slots"])
def test_pending_loads_make_progress_when_the_engine_is_full(limit, policy):
    rig = CheckedRig(connector=True, async_scheduling=True, policy=policy, **limit)
    requests = [rig.add(prompt(4), 3 * BLOCK, {"stored": 3 * BLOCK}, priority=index % 3) for index in range(12)]
    rig.drain(max_steps=12 * (3 * BLOCK + 10))
    assert [rig.cached_tokens[request.request_id] for request in requests] == [3 * BLOCK] * 12
    assert stats(rig).running == 0


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_request_that_cannot_fit_the_whole_pool_ends_and_holds_up_nobody(async_scheduling, messages):
    rig = CheckedRig(4, async_scheduling=async_scheduling)
    requests = [rig.add(prompt(4)), rig.add(prompt(3), 3 * BLOCK), rig.add(prompt(1), 2)]
    rig.drain(200)
    assert [rig.finish_reasons[request.request_id] for request in requests] == ["error", "length", "length"]
    assert [request.num_output_tokens for request in requests] == [0, BLOCK, 2]
    assert sum("do not fit the KV cache" in message for message in messages) == 2
