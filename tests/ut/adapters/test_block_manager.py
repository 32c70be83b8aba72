"""Admission, eviction and invalidation through our scheduler, over a mock of vLLM's scheduler."""

import itertools
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest

from rigs.mocks import in_place_of_vllm
from rigs.mocks.sampler import SamplingParams
from rigs.mocks.scheduler import BLOCK, Request, Scheduler
from vllm_ascend_cache import settings

_numbers = itertools.count()


@pytest.fixture(params=["0.23", "0.35"])
def new_scheduler(request):
    def build(num_blocks, stock=False, **options):
        config = SimpleNamespace(
            scheduler_config=SimpleNamespace(scheduler_reserve_full_isl=True),
            observability_config=SimpleNamespace(),
            parallel_config=SimpleNamespace(data_parallel_index=0),
            kv_transfer_config=None,
            lora_config=None,
            model_config=SimpleNamespace(runner_type="generate"),
        )
        ours = import_module("vllm_ascend_cache.adapters.scheduler.scheduler").AscendCacheScheduler
        # Not `patches.with_mixins`, which would miss the methods that the mock has no need for.
        cls = Scheduler if stock else type("Ours", (ours, Scheduler), {})
        with mock.patch.object(settings, "current", lambda: settings.Settings(**options)):
            return cls(config, SimpleNamespace(num_blocks=num_blocks + 1))

    # These differ by line, and tests/e2e/scheduler runs them on the real scheduler.
    by_line = dict(num_request_slots=lambda _: 8, collects_stats=lambda _: False, max_admission_blocks=lambda _: None)
    by_line |= dict.fromkeys(["num_hash_lookahead_tokens", "num_dropped_blocks", "retention_interval"], lambda _: 0)
    by_line |= dict(device_lookups=lambda _: {}, has_an_order_of_its_own=lambda _: True, limits_its_hit=lambda _: False)
    with in_place_of_vllm(request.param), mock.patch.multiple("vllm_ascend_cache.upstream.compat", **by_line):
        yield build


def prompt(num_blocks):
    return [next(_numbers)] * (num_blocks * BLOCK + 1)


def add(scheduler, tokens, max_tokens=1, **xargs):
    request = Request(str(next(_numbers)), tokens, SamplingParams(extra_args=xargs), max_tokens)
    scheduler.add_request(request)
    return request


def drain(scheduler):
    for _ in range(1000):
        scheduler.schedule()
        if not scheduler.requests:
            return
    raise TimeoutError


def serve(scheduler, tokens, **xargs):
    """The blocks that it hit."""
    _, num_tokens = scheduler.kv_cache_manager.get_computed_blocks(add(scheduler, tokens, **xargs))
    drain(scheduler)
    return num_tokens // BLOCK


@pytest.mark.parametrize(
    ("options", "is_preempted"), [({}, False), ({"decode_reserve": 0}, True), ({"stock": True}, True)]
)
def test_the_decode_reserve_holds_back_a_request_that_would_be_preempted(new_scheduler, options, is_preempted):
    scheduler = new_scheduler(6, **options)
    requests = [add(scheduler, prompt(2), 2 * BLOCK) for _ in range(2)]
    drain(scheduler)
    assert any(request.num_preemptions for request in requests) == is_preempted


def test_a_deferred_request_counts_once_with_its_reason_and_nobody_overtakes_it(new_scheduler):
    scheduler = new_scheduler(6)
    first, deferred, small = add(scheduler, prompt(2), 2 * BLOCK), add(scheduler, prompt(2), 5), add(scheduler, [1])
    for _ in range(3):
        scheduler.schedule()
    stats = scheduler.metrics.block_stats()
    assert (scheduler.running, scheduler.waiting) == ([first], [deferred, small])
    assert (stats.deferred_for_reserve, stats.deferred_for_blocks) == (1, 0)
    assert (stats.running, stats.free, scheduler.admission_gate.num_reserved_blocks()) == (3, 3, 1)


def test_the_reserve_is_waived_for_a_request_that_would_run_alone(new_scheduler):
    scheduler = new_scheduler(4, decode_reserve=100)
    request = add(scheduler, prompt(3), 100)
    scheduler.schedule()
    assert scheduler.running == [request]


def test_blank_blocks_go_first_and_then_tails_before_heads(new_scheduler):
    scheduler, tokens = new_scheduler(8, retention_policy="lru"), prompt(4)
    serve(scheduler, tokens)
    serve(scheduler, prompt(3))
    assert scheduler.metrics.block_stats().evicted == 0
    serve(scheduler, prompt(2))
    assert scheduler.metrics.block_stats().evicted == 2
    assert serve(scheduler, tokens) == 2


@pytest.mark.parametrize(("policy", "num_hit"), [("lru", 0), ("hits", 3)])
def test_the_policy_decides_whether_a_prompt_that_was_hit_outlives_newer_ones(new_scheduler, policy, num_hit):
    scheduler, favourite = new_scheduler(12, retention_policy=policy), prompt(3)
    assert [serve(scheduler, favourite) for _ in range(3)] == [0, 3, 3]
    for _ in range(4):
        serve(scheduler, prompt(3))
    assert serve(scheduler, favourite) == num_hit


@pytest.mark.parametrize(("options", "num_hit"), [({}, 3), ({"max_priority": 0}, 0)])
def test_a_priority_survives_a_flood_if_the_operator_allows_it(new_scheduler, options, num_hit):
    scheduler, tokens = new_scheduler(12, retention_policy="lru", **options), prompt(3)
    serve(scheduler, tokens, cache_priority=50)
    for _ in range(20):
        serve(scheduler, prompt(3))
    assert scheduler.metrics.block_stats().held_by_priority == num_hit
    assert serve(scheduler, tokens) == num_hit


def test_a_priority_never_keeps_a_request_from_running(new_scheduler):
    scheduler = new_scheduler(6)
    serve(scheduler, tokens := prompt(3), cache_priority=100)
    assert [serve(scheduler, prompt(5)), serve(scheduler, tokens)] == [0, 0]


def test_a_reset_forgets_blocks_and_priorities(new_scheduler):
    scheduler = new_scheduler(12)
    serve(scheduler, tokens := prompt(3), cache_priority=50)
    assert scheduler.reset_prefix_cache()
    stats = scheduler.metrics.block_stats()
    assert (stats.free, stats.cached, stats.held_by_priority) == (12, 0, 0)
    assert [serve(scheduler, tokens), serve(scheduler, tokens)] == [0, 3]


def test_new_weights_empty_the_cache_while_a_request_runs(new_scheduler):
    scheduler, idle, busy = new_scheduler(20), prompt(3), prompt(3)
    serve(scheduler, idle)
    running = add(scheduler, busy, 2 * BLOCK)
    scheduler.schedule()
    scheduler.keys.weight_versions.weights_change()
    drain(scheduler)
    assert running.num_output_tokens == 2 * BLOCK
    assert [serve(scheduler, tokens) for tokens in (idle, busy, idle, busy)] == [0, 0, 3, 3]
