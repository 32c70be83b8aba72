"""Where a hybrid model's states are kept. The simulated worker checks every state that a request goes on from."""

import itertools
import random

import pytest

from rigs.scheduler import LINE, NUM_STATE_GROUPS, SAMPLED_TOKEN, Rig
from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.storage import SimulatedStorage
from rigs.traffic import Source, chats, coding_agents, shared_documents
from tests.e2e.scheduler.support import CheckedRig, flood, prompt, stats
from vllm_ascend_cache.kv_offload.layout import group_of
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec
from vllm_ascend_cache.tools.replay.caches.block_cache import Shape
from vllm_ascend_cache.tools.replay.caches.deployment import Deployment, replay_deployment
from vllm_ascend_cache.tools.replay.reader import Trace

PINNED = {"cache_priority": 80}
MODES = {
    "plain": dict(layout="hybrid"),
    "async": dict(layout="hybrid-states-first", async_scheduling=True),
    "mtp": dict(layout="hybrid", num_drafts=2),
    "mtp-async": dict(layout="hybrid-states-first", num_drafts=2, async_scheduling=True),
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
each_chunk = pytest.mark.parametrize("chunk", [BLOCK, 2048])


def reach(num_shared_blocks, mode):
    """The tokens that a lookup can hit. With MTP, all lines but 0.30 need to see past the end of the hit."""
    return BLOCK * (num_shared_blocks - ("num_drafts" in mode and LINE != "0.30"))


def from_a_tier(num_shared_blocks, mode):
    """0.23's connector need not see past the end, so it can use a state there if a chunk happened to leave one."""
    return {reach(num_shared_blocks, mode), *[num_shared_blocks * BLOCK] * (LINE == "0.23")}


@pytest.fixture
def disk():
    runtime = SimulatedRuntime()
    yield SimulatedStorage(runtime, random.Random(0)), runtime
    runtime.stop()


def serve_on_a_new_engine(disk, prompts, num_blocks=100, num_slots=200, xargs=None, **options):
    """Their hits. The engine has a disk, and has written all that it is going to."""
    storage, runtime = disk
    engine = SimulatedEngine(runtime, num_blocks, num_slots, [TierSpec(DISK, storage)], **options)
    hits = [engine.serve(tokens, 3, xargs) for tokens in prompts]
    runtime.sleep(5)
    assert not engine.leaks()
    return hits


@each_mode
@pytest.mark.parametrize("tail", [5, BLOCK, 3 * BLOCK + 5])
def test_the_third_request_hits_a_shared_system_prompt(mode, tail):
    rig, system = CheckedRig(100, **mode), prompt(3, extra=0)
    hits = [rig.serve(system + prompt(0, tail)) for _ in range(3)]
    assert (hits[0], hits[2]) == (0, reach(3, mode))


@each_mode
def test_the_third_hits_when_all_three_arrive_together(mode):
    rig, system = CheckedRig(100, **mode), prompt(3, extra=0)
    requests = [rig.add(system + prompt(2)) for _ in range(3)]
    rig.drain()
    assert rig.cached_tokens[requests[2].request_id] == reach(3, mode)


@each_mode
@each_chunk
@pytest.mark.parametrize("engines", [(2, 1), (1, 1, 1)])
@pytest.mark.parametrize("second_tail", [5, 2 * BLOCK + 5])
def test_the_third_hits_from_the_disk_when_earlier_engines_served_the_others(disk, mode, chunk, engines, second_tail):
    system = prompt(3, extra=0)
    prompts = iter(system + prompt(0, tail) for tail in (3 * BLOCK + 5, second_tail, 2 * BLOCK + 5))
    for count in engines:
        hits = serve_on_a_new_engine(disk, itertools.islice(prompts, count), max_num_batched_tokens=chunk + 3, **mode)
    assert hits[0] in from_a_tier(3, mode)


def test_a_prefix_that_was_evicted_is_still_known():
    rig, system = CheckedRig(40, layout="hybrid"), prompt(3, extra=0)
    rig.serve(system + prompt(2))
    flood(rig)
    assert [rig.serve(system + prompt(2)) for _ in range(2)] == [0, 3 * BLOCK]


@each_mode
@each_chunk
@pytest.mark.parametrize(("shared", "closing"), [(3 * BLOCK, 0), (3 * BLOCK, 5), (4 * BLOCK - 2, 5)])
def test_the_first_request_that_starts_with_a_pinned_prompt_hits_it(mode, chunk, shared, closing):
    rig, system = CheckedRig(64, max_num_batched_tokens=chunk + 3, **mode), prompt(0, shared)
    rig.serve(system + prompt(0, closing), xargs=PINNED)
    for _ in range(2):
        flood(rig, num_pools=1)
        assert rig.serve(system + prompt(2)) >= reach(3, mode)


@each_mode
def test_a_pinned_prompt_is_hit_from_the_disk(disk, mode):
    system = prompt(3, extra=0)
    serve_on_a_new_engine(disk, [system], xargs=PINNED, **mode)
    assert serve_on_a_new_engine(disk, [system + prompt(2)], **mode)[0] in from_a_tier(3, mode)


@pytest.mark.parametrize("policy", ["default", "lru"])
def test_the_states_that_chunks_and_answers_pass_push_out_nothing(policy):
    rig = CheckedRig(50, layout="hybrid", max_num_batched_tokens=BLOCK, options={"retention_policy": policy})
    older, long = prompt(4), prompt(12)
    rig.serve(older)
    rig.serve(long, 8 * BLOCK)
    assert stats(rig).evicted > 8 * NUM_STATE_GROUPS
    assert rig.serve(older) == 4 * BLOCK
    assert rig.serve(long) == 12 * BLOCK
    assert rig.serve(long + [SAMPLED_TOKEN] * (8 * BLOCK)) == 20 * BLOCK


def test_a_pool_with_room_keeps_transient_states_and_a_hit_promotes_one():
    rig, long = CheckedRig(60, layout="hybrid", max_num_batched_tokens=BLOCK), prompt(8)
    rig.serve(long)
    assert rig.serve(long[: 3 * BLOCK] + prompt(1)) == 3 * BLOCK
    rig.serve(prompt(12))
    assert rig.serve(long[: 3 * BLOCK] + prompt(1)) == 3 * BLOCK
    assert rig.serve(long[: 5 * BLOCK] + prompt(1)) == 3 * BLOCK


def test_transient_states_push_nothing_out_of_the_host(disk):
    engine = SimulatedEngine(disk[1], 100, 40, layout="hybrid", max_num_batched_tokens=BLOCK)
    older, long = prompt(4), prompt(16)
    for tokens in (older, long):
        engine.serve(tokens)
    assert engine.scheduler.reset_prefix_cache()
    assert [engine.serve(tokens) for tokens in (older, long)] == [4 * BLOCK, 16 * BLOCK]


@each_mode
@pytest.mark.parametrize(("num_blocks", "extra"), [(16, 0), (32, 0), (51, 2)])
def test_a_long_prompt_writes_few_states_to_the_disk(disk, mode, num_blocks, extra):
    """32K tokens in blocks of 2,048, 1,024 and 640, with a chunk for each block."""
    tokens = prompt(num_blocks, extra)
    serve_on_a_new_engine(disk, [tokens], max_num_batched_tokens=BLOCK + 3, **mode)
    attention = 0 if mode["layout"] == "hybrid" else NUM_STATE_GROUPS
    groups = [group_of(name.key) for name in disk[0].entries]
    assert groups.count(attention) == num_blocks
    assert len(groups) <= 1.5 * num_blocks
    whole, most = serve_on_a_new_engine(disk, [tokens + prompt(1), tokens[: -3 * BLOCK] + prompt(1)], **mode)
    assert whole >= reach(num_blocks, mode)
    assert most >= (num_blocks - 3) // 18 * 17 * BLOCK


@pytest.mark.line("0.30", "0.35")
def test_an_interval_that_the_operator_sets_keeps_its_states():
    rig = CheckedRig(60, layout="hybrid", max_num_batched_tokens=BLOCK, retention_interval=4 * BLOCK)
    rig.serve(long := prompt(6))
    rig.serve(prompt(4))
    rig.pool.free_blocks(rig.pool.get_new_blocks(stats(rig).free))
    assert rig.serve(long[: 4 * BLOCK] + prompt(1)) == 4 * BLOCK


@pytest.mark.parametrize("policy", ["default", pytest.param("lru", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("traffic", "num_blocks", "chunk"),
    [
        (lambda source: shared_documents(source, num_documents=40), 300, 64),
        (lambda source: coding_agents(source, num_users=12, first_prompt=8), 150, 2048),
        pytest.param(chats, 1500, 64, marks=pytest.mark.full),
        pytest.param(shared_documents, 100_000, 32, marks=pytest.mark.full),
    ],
)
def test_replay_is_within_a_tenth_of_the_scheduler(policy, traffic, num_blocks, chunk):
    prompts, rng = list(itertools.islice(traffic(Source(0)), 300)), random.Random(0)
    lengths = [len(blocks) * BLOCK + rng.randrange(BLOCK) for blocks in prompts]
    options = dict(block_size=BLOCK, max_num_batched_tokens=chunk, options={"retention_policy": policy})
    rig, served = Rig(num_blocks, layout="hybrid", **options), 0
    for blocks, length in zip(prompts, lengths, strict=True):
        served += rig.serve([block for block in (*blocks, 0) for _ in range(BLOCK)][:length])
    trace = Trace(BLOCK, prompts, sum(lengths), lengths)
    deployment = Deployment(Shape(BLOCK, NUM_STATE_GROUPS), num_blocks, chunk_size=chunk)
    replayed = sum(map(sum, replay_deployment(trace, deployment, policy)))
    assert served > 0.1 * sum(lengths)
    assert replayed == pytest.approx(served, rel=0.1)
