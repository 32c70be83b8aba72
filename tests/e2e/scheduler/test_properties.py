"""Random arrivals, aborts, preemptions and resets, through the real scheduler and KV cache manager."""

import time
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from vllm.v1.request import RequestStatus

from tests.e2e.scheduler.support import BLOCK, CheckedRig, stats

SMALL_STEPS = dict(max_num_seqs=6, max_num_batched_tokens=3 * BLOCK, max_model_len=12 * BLOCK)
CASES = {
    "dense": dict(num_blocks=16),
    "no-reserve": dict(num_blocks=14, options={"decode_reserve": 0, "retention_policy": "hits"}),
    "priority-async": dict(num_blocks=14, policy="priority", async_scheduling=True, options={"decode_reserve": 1}),
    "mtp": dict(num_blocks=16, num_drafts=2, options={"retention_policy": "lru"}),
    "hybrid": dict(num_blocks=32, layout="hybrid"),
    "hybrid-states-first": dict(num_blocks=32, layout="hybrid-states-first"),
    "hybrid-async-mtp": dict(num_blocks=40, layout="hybrid", async_scheduling=True, num_drafts=1),
    "window": dict(num_blocks=28, layout="window"),
    "connector-async": dict(num_blocks=16, connector=True, async_scheduling=True),
    "no-caching": dict(num_blocks=24, layout="hybrid", prefix_caching=False),
}
PARTIAL_HITS = dict(num_blocks=36, layout="hybrid", hash_block_size=BLOCK // 2)


class Engine(RuleBasedStateMachine):
    def __init__(self, case, seen):
        super().__init__()
        self.rig = CheckedRig(**SMALL_STEPS | case)
        self.scheduler = self.rig.scheduler
        self.requests = []
        self.seen = seen

    @rule(
        # Few distinct half-blocks, so that prefixes are shared, and prompts end on and off block boundaries.
        pieces=st.lists(st.integers(0, 2), min_size=1, max_size=7),
        extra=st.sampled_from([0, 1, BLOCK // 2 + 1]),
        max_tokens=st.sampled_from([1, 5, 2 * BLOCK, 3 * BLOCK + 3]),
        cache_priority=st.sampled_from([None, None, 10, 90, "bad"]),
        priority=st.integers(0, 2),
        salt=st.sampled_from([None, None, "tenant"]),
        copies=st.integers(1, 3),
    )
    def arrive(self, pieces, extra, max_tokens, cache_priority, priority, salt, copies):
        tokens = [piece for piece in pieces for _ in range(BLOCK)] + [3] * extra
        xargs = {"cache_priority": cache_priority, "stored": BLOCK * (len(pieces) // 2) * (priority == 1)}
        for _ in range(copies):
            self.requests.append(self.rig.add(tokens, max_tokens, xargs, priority=priority, cache_salt=salt))

    @rule(index=st.integers(0, 100))
    def continue_a_conversation(self, index):
        if ended := [one for one in self.requests if one.is_finished() and one.num_tokens < 8 * BLOCK]:
            last = ended[index % len(ended)]
            tokens = [*last.all_token_ids, *[4] * BLOCK]
            self.requests.append(self.rig.add(tokens, 3, cache_salt=last.cache_salt))

    @rule(count=st.sampled_from([1, 2, 8, 40]))
    def step(self, count):
        for _ in range(count):
            if self.rig.is_busy:
                self.rig.step()
                self.blocks_add_up()

    @precondition(lambda self: self.scheduler.requests)
    @rule(index=st.integers(0, 100))
    def abort(self, index):
        ids = list(self.scheduler.requests)
        self.scheduler.finish_requests(ids[index % len(ids)], RequestStatus.FINISHED_ABORTED)

    @precondition(lambda self: self.scheduler.running)
    @rule()
    def preempt(self):
        self.rig.settle()
        if self.scheduler.running:
            self.scheduler._preempt_request(self.scheduler.running.pop(), time.monotonic())
            # The scheduler admits nobody in a step in which it preempts.
            getattr(self.scheduler, "prev_step_scheduled_req_ids", set()).clear()

    @rule(force=st.booleans())
    def reset(self, force):
        self.rig.settle()
        # vLLM cannot force a reset while a connector holds blocks.
        if self.scheduler.reset_prefix_cache(reset_running_requests=force and not self.scheduler.connector):
            self.seen["resets"] += 1
            assert stats(self.rig).cached == stats(self.rig).held_by_priority == 0

    @rule(index=st.integers(0, 100))
    def drop_an_idle_block(self, index):
        """As vLLM does after a failed load."""
        if idle := self.rig.pool.free_block_queue.get_all_free_blocks():
            self.rig.manager.evict_blocks({idle[index % len(idle)].block_id})

    @invariant()
    def blocks_add_up(self):
        pool, now = self.rig.pool, stats(self.rig)
        idle = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
        assert sorted(idle) == [block.block_id for block in pool.blocks[1:] if block.ref_cnt == 0]
        assert now.free + now.cached == len(idle) == pool.get_num_free_blocks()
        assert now.free + now.cached + now.running == len(pool.blocks) - 1
        assert now.held_by_priority <= len(pool.blocks) // 2
        if queue := self.scheduler.retention_queue:
            ranked = [block.block_id for block in queue._block_of.values() if block.ref_cnt == 0]
            assert sorted([*queue._blank, *queue._spare, *ranked]) == sorted(idle)
            assert len(ranked) == len(queue.policy)
            assert all(block.block_hash is None for block in queue._blank.values())

    def teardown(self):
        self.rig.drain(max_steps=100 + 100 * len(self.requests))
        self.blocks_add_up()
        assert all(request.is_finished() for request in self.requests)
        assert stats(self.rig).running == stats(self.rig).reserved == 0
        self.seen["preemptions"] += sum(request.num_preemptions for request in self.requests)
        self.seen["hits"] += sum(self.rig.cached_tokens.values())
        self.seen["evictions"] += stats(self.rig).evicted
        self.seen["deferrals"] += stats(self.rig).deferred_for_blocks + stats(self.rig).deferred_for_reserve


@pytest.mark.parametrize("examples", [15, pytest.param(80, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in CASES.items()),
        pytest.param(PARTIAL_HITS, id="partial-hits", marks=pytest.mark.line("0.35")),
    ],
)
def test_blocks_add_up_no_hit_is_wrong_and_every_request_ends(case, examples):
    seen = Counter()
    seeded = dict(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(
        lambda: Engine(case, seen), settings=settings(max_examples=examples, stateful_step_count=40, **seeded)
    )
    expected = {"resets", "preemptions", "deferrals"} | (
        {"hits", "evictions"} if "prefix_caching" not in case else set()
    )
    assert expected <= set(+seen)
