"""Replicas, routes and tiers. A block holds two tokens here, and every prompt has one token more than its blocks."""

import pytest

from rigs.traffic import generate
from vllm_ascend_cache.tools.replay.caches import tiers
from vllm_ascend_cache.tools.replay.caches.block_cache import Shape
from vllm_ascend_cache.tools.replay.caches.dense import replay
from vllm_ascend_cache.tools.replay.caches.deployment import Deployment, Router, replay_deployment, replay_optimal
from vllm_ascend_cache.tools.replay.reader import Trace

DENSE, HYBRID = Shape(2), Shape(2, 3)
A, B, C = ([*range(start, start + 4)] for start in (10, 20, 30))
AGENTS = generate("coding agents", 200, seed=0)


def trace_of(prompts):
    lengths = [2 * len(prompt) + 1 for prompt in prompts]
    return Trace(2, prompts, sum(lengths), lengths)


def hits(prompts, deployment, policy="lru"):
    """In blocks: from the device, the host and the disk."""
    return [tuple(tokens // 2 for tokens in hit) for hit in replay_deployment(trace_of(prompts), deployment, policy)]


def test_one_replica_without_tiers_is_the_plain_replay():
    expected = [(hit, 0, 0) for hit in replay(AGENTS, "default", 150)]
    assert hits(AGENTS, Deployment(DENSE, 150, route="prefix"), "default") == expected


@pytest.mark.parametrize(("route", "expected"), [("round-robin", [0, 0, 0, 0]), ("prefix", [0, 0, 4, 4])])
@pytest.mark.parametrize("shape", [DENSE, HYBRID])
def test_only_the_prefix_route_finds_the_replica_that_has_a_prompt(shape, route, expected):
    assert list(map(sum, hits([A, B, B, A], Deployment(shape, 50, num_replicas=2, route=route)))) == expected


def test_prefix_route_follows_a_prompt_into_the_host_tier():
    prompts = [A, B, C, [40, 41, 42, 43], B]
    assert hits(prompts, Deployment(DENSE, 4, 8, num_replicas=2, route="prefix"))[-1] == (0, 4, 0)


@pytest.mark.parametrize(("num_held", "shares"), [(3, [1, 1, 1, 1]), (4, [1.5, 0.83, 0.83, 0.83])])
def test_a_match_draws_requests_from_a_third_of_the_prompt_and_within_a_share_of_the_load(num_held, shares):
    router = Router("prefix", 4)
    chosen = [router.choose(12, lambda replica: 0 if replica else num_held) for _ in range(4000)]
    assert [chosen.count(replica) / 1000 for replica in range(4)] == pytest.approx(shares, abs=0.05)


def test_each_block_is_credited_to_the_nearest_tier_that_has_it():
    assert hits([A, B, A], Deployment(DENSE, 5, 7, 8))[-1] == (1, 2, 1)


def test_replicas_share_the_disk_and_not_the_host_tier():
    assert hits([A, A], Deployment(DENSE, 4, 4, 4, num_replicas=2))[-1] == (0, 0, 4)
    assert hits([A, A], Deployment(DENSE, 4, 4, num_replicas=2))[-1] == (0, 0, 0)


def test_disk_evicts_the_oldest_prefix_from_its_tail():
    assert hits([A, B, C, A], Deployment(DENSE, 4, 4, 10))[-1] == (0, 0, 2)


def test_prompt_that_the_device_serves_alone_is_not_refreshed_on_the_disk():
    assert hits([A, B, A, C, C, A], Deployment(DENSE, 4, 4, 8, num_replicas=2))[2::3] == [(4, 0, 0), (0, 0, 0)]


def test_no_more_is_restored_than_the_host_tier_holds():
    assert hits([A, B, A], Deployment(DENSE, 4, 3, 100))[-1] == (0, 0, 3)


def test_hybrid_restore_ends_at_a_state_which_takes_room():
    assert hits([A, A], Deployment(HYBRID, 20, 7, 7, num_replicas=2))[-1] == (0, 0, 4)
    assert hits([A, A], Deployment(HYBRID, 20, 7, 6, num_replicas=2))[-1] == (0, 0, 0)
    assert hits([A, A], Deployment(HYBRID, 20, 7, 6, num_replicas=2, state_fill=0.5))[-1] == (0, 0, 4)


def test_hybrid_state_is_kept_where_a_prompt_leaves_what_the_disk_has():
    prompts = [A, [*A[:2], 50], [*A[:2], 60]]
    assert hits(prompts, Deployment(HYBRID, 20, 20, 100, num_replicas=3))[1:] == [(0, 0, 0), (0, 0, 2)]


@pytest.mark.parametrize(("num_shared", "expected"), [(17, 0), (30, 18), (37, 36)])
def test_few_transient_states_reach_the_disk(num_shared, expected):
    long = list(range(40))
    deployment = Deployment(HYBRID, 200, 200, 200, num_replicas=2, chunk_size=2)
    assert hits([long, [*long[:num_shared], 99]], deployment)[-1] == (0, 0, expected)


@pytest.mark.parametrize("shape", [DENSE, HYBRID])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (30, 2, 500), (5, 60, 0), (80, 150, 400)])
def test_optimal_is_the_ceiling_for_any_sizes_and_route(shape, sizes):
    deployments = [Deployment(shape, *sizes, 3, route, chunk_size=16) for route in ("round-robin", "prefix")]
    ceiling = sum(replay_optimal(trace_of(AGENTS), deployments[0])) // 2
    assert max(sum(map(sum, hits(AGENTS, one, "default"))) for one in deployments) <= ceiling


@pytest.mark.parametrize("shape", [DENSE, HYBRID])
def test_an_ended_request_holds_nothing_in_the_host_tier(shape):
    one = tiers.Tiers(shape, "lru", 100, None)
    for prompt, on_device in [(A[:2], 0), (A, 2), (A, 2)]:
        restored = one.restore(prompt, 2 * len(prompt) + 1, on_device)
        one.store(prompt, {on_device + restored.from_host: True, len(prompt): True} if shape is HYBRID else {})
        assert len(one.host.policy) == len(one.host.keys)
