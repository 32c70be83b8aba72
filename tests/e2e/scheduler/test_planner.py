"""The planner in the real scheduler: who goes first, how long a step is, and that every request gets its turn."""

import pickle
import random
import time
from collections import Counter
from unittest import mock

import pytest
from vllm import EngineArgs, SamplingParams
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.request import Request, RequestStatus

from rigs.harness import BASE_OPTIONS
from rigs.scheduler import Rig
from rigs.simulation.deadlines import DeadlineWatch
from rigs.simulation.engine import SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.storage import SimulatedStorage
from tests.e2e.scheduler.support import BLOCK, CheckedRig, prompt
from vllm_ascend_cache.adapters.scheduler.ranking import LOOKAHEAD
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec
from vllm_ascend_cache.upstream import our_config

MODES = {
    "plain": {},
    "async-mtp": dict(async_scheduling=True, num_drafts=2),
    "priority": dict(policy="priority"),
    "hybrid": dict(layout="hybrid"),
    "hybrid-async-mtp": dict(layout="hybrid", async_scheduling=True, num_drafts=1),
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
SMALL_STEPS = dict(max_num_batched_tokens=4 * BLOCK)


class TimedRig(Rig):
    """Its steps take time, of which the planner sees only the clock."""

    def __init__(self, num_blocks=400, step_seconds=0.05, **options):
        self.now, self.steps, self._step_seconds = 0.0, [], step_seconds
        super().__init__(num_blocks, clock=lambda: self.now, **options)

    def execute(self, batch):
        seconds = self._step_seconds
        for request_id, num_tokens in batch.num_scheduled_tokens.items():
            seconds += num_tokens * (7e-4 + 5e-8 * self.scheduler.requests[request_id].num_computed_tokens)
        self.now += seconds
        self.steps.append((seconds, batch.num_scheduled_tokens))
        return super().execute(batch)

    def chunks_of(self, request):
        return [counts[request.request_id] for _, counts in self.steps if request.request_id in counts]


def steps_to_first_token(rig, request, most=500):
    for num_steps in range(most):
        if request.num_output_tokens:
            return num_steps
        rig.step()
    raise TimeoutError


def started(rig, *args, **kwargs):
    request = rig.add(*args, **kwargs)
    rig.step()
    assert request.status is RequestStatus.RUNNING
    return request


def decoding(rig):
    request = rig.add([5] * 1000, 5000)
    steps_to_first_token(rig, request)
    rig.step()
    return request


def image(name, offset, length):
    return MultiModalFeatureSpec(
        data={}, modality="image", identifier=name, mm_position=PlaceholderRange(offset, length)
    )


# The order.


@each_mode
def test_a_hit_overtakes_a_shorter_cold_prompt_that_is_running(mode):
    rig = CheckedRig(200, **SMALL_STEPS, **mode)
    rig.serve(known := prompt(50))
    cold = started(rig, prompt(40))
    hit = rig.add(known)
    assert steps_to_first_token(rig, hit) <= 4
    assert rig.cached_tokens[hit.request_id] >= 48 * BLOCK
    assert not cold.num_output_tokens
    assert steps_to_first_token(rig, cold) <= 12


@pytest.mark.parametrize(
    ("setup", "priority"), [(dict(options={"prefill_order": "arrival"}), 0), (dict(policy="priority"), 1)]
)
def test_it_does_not_in_the_order_of_arrival_or_with_a_lower_priority(setup, priority):
    rig = CheckedRig(200, **SMALL_STEPS, **setup)
    rig.serve(known := prompt(50))
    cold = started(rig, prompt(40))
    steps_to_first_token(rig, rig.add(known, priority=priority))
    assert cold.num_output_tokens


def test_a_higher_priority_overtakes_less_work():
    rig = CheckedRig(200, policy="priority", **SMALL_STEPS)
    short = started(rig, prompt(10), priority=1)
    steps_to_first_token(rig, rig.add(prompt(40, extra=0)))
    assert short.num_computed_tokens == 4 * BLOCK


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("layout", ["dense", "hybrid"])
def test_a_hit_in_a_tier_overtakes_too(tier, layout):
    runtime, known = SimulatedRuntime(), prompt(60)
    specs = [TierSpec(DISK, SimulatedStorage(runtime, random.Random(0)))] if tier == "disk" else []
    first, second = (
        SimulatedEngine(runtime, 200, 400, specs, layout=layout, max_num_batched_tokens=BLOCK) for _ in "12"
    )
    first.serve(known)
    runtime.sleep(1)
    assert first.scheduler.reset_prefix_cache()
    engine = second if tier == "disk" else first
    cold = engine.add(prompt(50))
    while cold.status is not RequestStatus.RUNNING:
        engine.step()
    hit = engine.add(known)
    steps_to_first_token(engine, hit)
    assert engine.cached_tokens[hit.request_id] == 60 * BLOCK
    assert not cold.num_output_tokens
    engine.drain()
    runtime.sleep(1)
    assert not engine.leaks()
    runtime.stop()


def test_a_prefix_that_was_evicted_meanwhile_no_longer_counts():
    rig = CheckedRig(200, max_num_seqs=1)
    rig.serve(known := prompt(50))
    started(rig, prompt(1), 3)
    was_a_hit, short = rig.add(known), rig.add(prompt(5))
    rig.manager.evict_blocks({block.block_id for block in rig.pool.blocks[1:] if not block.ref_cnt})
    steps_to_first_token(rig, short)
    assert not was_a_hit.num_output_tokens


def test_questions_about_one_document_stay_together_in_a_batch():
    rig, documents = CheckedRig(30, max_num_seqs=2, **SMALL_STEPS), [prompt(20, extra=0) for _ in range(4)]
    for document in documents:
        for length in range(1, 5):
            rig.add(document + prompt(0, length))
    rig.drain()
    assert Counter(rig.cached_tokens.values()) == {0: 4, 20 * BLOCK: 12}


def test_a_request_does_not_overtake_the_prefill_that_computes_its_prefix():
    rig, document = CheckedRig(200, **SMALL_STEPS), prompt(40, extra=0)
    started(rig, document + prompt(8))
    assert rig.serve(document + prompt(0)) == 40 * BLOCK


def test_a_request_that_was_preempted_twice_goes_before_a_hit():
    rig = CheckedRig(200, max_num_seqs=1, **SMALL_STEPS)
    old, preempted = rig.add(prompt(30)), rig.add(prompt(10))
    for _ in range(2):
        rig.step()
        assert rig.scheduler.running == [preempted]
        rig.scheduler.reset_prefix_cache(reset_running_requests=True)
    short = rig.add(prompt(0))
    steps_to_first_token(rig, preempted)
    assert (old.num_output_tokens, short.num_output_tokens) == (0, 0)


# Every request gets its turn.


@each_mode
@pytest.mark.parametrize("num_blocks", [45, 200], ids=["no room", "room"])
def test_a_long_prompt_ends_within_its_bound_under_an_endless_stream_of_short_ones(mode, num_blocks):
    rig, watch = CheckedRig(num_blocks, max_num_seqs=4, **SMALL_STEPS, **mode), DeadlineWatch()
    long, num_overtakers = rig.add(prompt(30), 4), 0
    while not long.is_finished():
        while len(rig.scheduler.requests) < 8:
            rig.add(prompt(1), 3)
            num_overtakers += 1
        watch.before_step(rig.scheduler)
        watch.after_step(rig.scheduler, rig.step())
    assert num_overtakers > 20


def test_a_request_that_finds_no_room_does_not_hold_up_the_prefill_that_has_it():
    rig = CheckedRig(44, **SMALL_STEPS)
    long = started(rig, prompt(40))
    short = rig.add(prompt(10))
    assert steps_to_first_token(rig, long) <= 11
    assert steps_to_first_token(rig, short) <= 4


def test_a_prefill_that_lacks_the_encoder_cache_does_not_hold_up_the_one_that_has_it():
    rig = CheckedRig(200, encoder_tokens=20 * BLOCK, **SMALL_STEPS)
    long = started(rig, prompt(40), mm_features=[image("first", 1, 20 * BLOCK)])
    short = rig.add(prompt(15), mm_features=[image("second", 5 * BLOCK, 8 * BLOCK)])
    rig.drain(40)
    assert long.num_output_tokens == short.num_output_tokens == 1


def test_a_request_that_gets_no_chunk_pins_no_encoder_output():
    """The running prefill needs that room for its next item."""
    rig = CheckedRig(300, layout="hybrid", encoder_tokens=8 * BLOCK, max_num_batched_tokens=3 * BLOCK + 8)
    shared = image("shared", 1, 8 * BLOCK)
    running = started(rig, prompt(20), mm_features=[shared, image("next", 10 * BLOCK, 8 * BLOCK)])
    waiting = rig.add(prompt(60), mm_features=[shared])
    rig.step()
    assert waiting.status is RequestStatus.WAITING
    assert rig.scheduler.encoder_cache_manager.cached["shared"] == {running.request_id}
    rig.drain(60)
    assert running.num_output_tokens == waiting.num_output_tokens == 1


def with_adapter(rig, number, *args):
    request = rig.add(*args, lora_request=LoRARequest(f"adapter-{number}", number, f"/nowhere/{number}"))
    rig.scheduler.keys.lora._hashing[request][1].result()
    return request


def test_a_prefill_that_is_overtaken_keeps_its_adapters_slot():
    rig = CheckedRig(200, lora_config=LoRAConfig(max_loras=1), **SMALL_STEPS)
    long = with_adapter(rig, 1, prompt(40))
    rig.step()
    plain, other = rig.add(prompt(8)), with_adapter(rig, 2, prompt(10), 20)
    while not other.is_finished():
        assert {long.request_id, other.request_id} - rig.step().num_scheduled_tokens.keys()
        assert plain.is_finished() or not long.is_finished()


def test_an_adapter_gets_a_slot_under_an_endless_stream_for_another():
    rig = CheckedRig(200, lora_config=LoRAConfig(max_loras=1))
    with_adapter(rig, 1, prompt(1), 5)
    rig.step()
    other = with_adapter(rig, 2, prompt(2))
    for _ in range(30):
        with_adapter(rig, 1, prompt(1), 5)
        rig.step()
    assert other.is_finished()


def test_a_step_looks_up_no_more_requests_when_more_wait():
    def num_lookups(num_waiting):
        rig, shared = Rig(200, block_size=BLOCK, max_num_seqs=4, **SMALL_STEPS), prompt(2, extra=0)
        for _ in range(num_waiting):
            rig.add(shared + prompt(2), 2)
        coordinator = rig.manager.coordinator
        with mock.patch.object(coordinator, "find_longest_cache_hit", wraps=coordinator.find_longest_cache_hit) as spy:
            for _ in range(10):
                rig.step()
        return spy.call_count

    assert 0 < num_lookups(1000) == num_lookups(200)


def test_only_so_many_requests_wait_for_a_disk_at_once_and_all_of_them_end():
    runtime = SimulatedRuntime()
    disk = SimulatedStorage(runtime, random.Random(0))
    engine = SimulatedEngine(runtime, 200, 400, [TierSpec(DISK, disk)])
    requests = [engine.add(prompt(1)) for _ in range(600)]
    engine.step()
    assert len(engine.tiers.prefetches.pending) == 256
    engine.drain(2000)
    assert all(request.num_output_tokens for request in requests)
    runtime.stop()


# The bound on a step.


@each_mode
@pytest.mark.parametrize("bound", [0.25, 0.5])
def test_while_others_decode_a_step_takes_about_the_bound(mode, bound):
    rig = TimedRig(block_size=1024 if "layout" in mode else 128, options={"max_step_seconds": bound}, **mode)
    rig.serve([4] * 5000)
    reader = decoding(rig)
    rig.steps.clear()
    steps_to_first_token(rig, rig.add([6] * 20_000))
    assert all(reader.request_id in counts for _, counts in rig.steps)
    assert max(seconds for seconds, _ in rig.steps) < 1.1 * bound
    assert sum(seconds for seconds, _ in rig.steps) > 0.75 * bound * len(rig.steps)


@pytest.mark.parametrize("layout", ["dense", "hybrid"])
def test_a_prefill_advances_in_each_step_where_decoding_alone_takes_longer_than_the_bound(layout):
    rig = TimedRig(step_seconds=2, layout=layout, block_size=1024, max_num_batched_tokens=1024)
    decoding(rig)
    long = rig.add([6] * 5000)
    assert steps_to_first_token(rig, long) == len(rig.chunks_of(long))


def test_a_hybrid_prefill_advances_where_decoding_leaves_no_room_for_a_whole_block():
    rig = TimedRig(layout="hybrid", block_size=1024, max_num_batched_tokens=1024, options={"max_step_seconds": 0})
    decoding(rig)
    assert steps_to_first_token(rig, rig.add([6] * 3000)) <= 6


@pytest.mark.parametrize("why", ["alone", "offline", "no bound"])
def test_no_clock_decides_the_chunks(why):
    with mock.patch.object(our_config, "is_offline", lambda _: why == "offline"):
        rig = TimedRig(options={"max_step_seconds": 0} if why == "no bound" else {})
    rig.serve([4] * 5000)
    num_decodes = 0 if why == "alone" else bool(decoding(rig))
    steps_to_first_token(rig, long := rig.add([6] * 6000))
    assert rig.chunks_of(long)[:2] == [2048 - num_decodes] * 2


def test_offline_the_speed_of_the_host_tier_decides_no_step():
    def steps(lag):
        with mock.patch.object(our_config, "is_offline", lambda _: True):
            engine = SimulatedEngine(SimulatedRuntime(), 30, 100, lag=lag, **SMALL_STEPS)
        for token in (10, 11, 12, 13) * 3:
            engine.add([token] * (12 * BLOCK + 1), 5)
        history = []
        for prompts in ([], [[10] * (13 * BLOCK), [20] * (5 * BLOCK)]):
            for tokens in prompts:
                engine.add(tokens, 5)
            while engine.is_busy:
                history.append(engine.step().num_scheduled_tokens)
        assert engine.copies.num_loaded
        return history

    assert steps(lag=0) == steps(lag=0.9)


@pytest.mark.parametrize("who_else", [None, "a stream in the batch", "an earlier user"])
def test_a_batch_gets_whole_steps_unless_somebody_watches_an_answer(who_else):
    rig = TimedRig(2000)
    rig.serve([4] * 5000, 5)
    if who_else == "an earlier user":
        decoding(rig)
    params = SamplingParams(max_tokens=500, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    if who_else == "a stream in the batch":
        rig.scheduler.add_request(Request("stream", [3] * 10, params, None, block_hasher=rig._hasher))
    batch = [rig.add([100 + number] * 1500, 200) for number in range(32)]
    steps_to_first_token(rig, batch[-1])
    assert (max(seconds for seconds, _ in rig.steps[-10:]) < 0.6) == bool(who_else)


def test_in_a_batch_hits_go_first_and_cold_prompts_keep_their_order():
    rig = Rig(4000, max_num_seqs=1)
    rig.serve([7] * 1000)
    cold = [rig.add([100 + number] * length) for number, length in enumerate(range(900, 100, -25))]
    hit = rig.add([7] * 1500)
    rig.drain()
    assert list(rig.finish_reasons)[1:] == [request.request_id for request in (hit, *cold)]


def test_a_users_own_threshold_holds():
    rig = TimedRig(long_prefill_token_threshold=100)
    decoding(rig)
    first, second = rig.add([6] * 1000), rig.add([8] * 1000)
    assert steps_to_first_token(rig, second) == 10
    assert rig.chunks_of(first) == rig.chunks_of(second) == [100] * 10


def test_nothing_is_cut_without_chunked_prefill():
    rig = TimedRig(enable_chunked_prefill=False)
    decoding(rig)
    steps_to_first_token(rig, long := rig.add([6] * 2000))
    assert rig.chunks_of(long) == [2000]


@pytest.mark.parametrize("mode", [{}, dict(num_drafts=2), dict(layout="hybrid"), MODES["hybrid-async-mtp"]], ids=str)
def test_a_prompt_whose_images_must_stay_whole_gets_vllms_chunks_until_they_are_computed(mode):
    chunks = []
    for bound in (0.2, 0):
        rig = TimedRig(encoder_tokens=2048, disable_chunked_mm_input=True, options={"max_step_seconds": bound}, **mode)
        decoding(rig)
        steps_to_first_token(rig, long := rig.add([6] * 5000, mm_features=[image("large", 300, 600)]))
        chunks.append(rig.chunks_of(long))
    bounded, unbounded = chunks
    assert bounded[0] == unbounded[0] > 900
    assert len(bounded) > len(unbounded)


def test_a_step_visits_only_so_many_of_those_that_wait_for_a_running_document():
    rig = TimedRig(4000)
    decoding(rig)
    document = started(rig, [6] * 8000)
    followers = [rig.add([6] * 8000 + [number]) for number in range(300)]
    planner = rig.scheduler.planner
    with mock.patch.object(planner, "is_parked", wraps=planner.is_parked) as is_parked:
        rig.step()
    assert 0 < is_parked.call_count <= LOOKAHEAD
    steps_to_first_token(rig, followers[-1])
    assert document.num_output_tokens
    assert rig.cached_tokens[followers[-1].request_id] == 8000 // 128 * 128


# The metrics.


def test_the_waits_add_up_to_the_times_of_the_first_tokens():
    rig, total = TimedRig(60), 0.0
    requests = [rig.add([token] * 3000, 30, arrival_time=time.time() - 2) for token in range(10, 14)]
    for request in requests:
        steps_to_first_token(rig, request)
        total += rig.now
    rig.drain()
    waits = rig.scheduler.planner.waits.seconds
    assert waits["turn"] + waits["room"] + waits["compute"] == pytest.approx(total)
    assert min(waits["turn"], waits["room"], waits["compute"]) > 1
    assert waits["restore"] == 0
    assert waits["arrival"] >= 4 * 2


# Where it is on.


@pytest.mark.parametrize(
    ("usage", "multiprocessing", "is_offline"),
    [
        ("LLM_CLASS", "1", True),
        ("ENGINE_CONTEXT", "0", True),
        ("ENGINE_CONTEXT", "1", False),
        ("OPENAI_API_SERVER", "0", False),
    ],
)
def test_an_engine_that_a_program_drives_is_offline(usage, multiprocessing, is_offline, lookup_model, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", multiprocessing)
    arguments = EngineArgs(str(lookup_model), **BASE_OPTIONS, skip_tokenizer_init=True)
    config = pickle.loads(pickle.dumps(arguments.create_engine_config(UsageContext[usage])))
    assert our_config.is_offline(config) == is_offline


@pytest.mark.line("0.35")
def test_an_order_that_the_operator_has_chosen_in_vllm_is_left_alone(messages):
    rig = CheckedRig(200, cache_aware_admission_window=8, **SMALL_STEPS)
    cold = started(rig, prompt(40))
    steps_to_first_token(rig, rig.add(prompt(1)))
    assert cold.num_output_tokens
    assert any("The planner is off" in message for message in messages)
