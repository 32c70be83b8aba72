"""What the default policy learns, on traffic small enough for a unit test."""

import itertools
import random

import pytest

from rigs.traffic import TRAFFIC, generate
from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.eviction.learned.shadow_lru import ShadowLRU
from vllm_ascend_cache.eviction.order import history_limit
from vllm_ascend_cache.tools.replay.caches.dense import replay

_ids = itertools.count()


def fresh(length=5):
    return list(itertools.islice(_ids, length))


def hits(prompts, policy, capacity, since=0):
    return sum(itertools.islice(replay(prompts, policy, capacity), since, None))


@pytest.mark.parametrize("name", TRAFFIC)
def test_keeps_up_with_lru(name):
    prompts = generate(name, 2000, seed=0)
    assert hits(prompts, "default", 1500) >= 0.98 * hits(prompts, "lru", 1500)


def test_favourite_survives_floods_from_a_cold_start():
    favourite = fresh()
    prompts = [favourite] * 3 + [fresh() for _ in range(40)] + [favourite]
    assert hits(prompts, "default", 50, since=43) == 5
    assert hits(prompts, "lru", 50, since=43) == 0


@pytest.mark.parametrize("num_prompts", [200, 1200])
def test_loop_larger_than_the_pool_gets_most_of_what_is_possible(num_prompts):
    prompts = [fresh() for _ in range(num_prompts)] * 10
    assert hits(prompts, "lru", 500) == 0
    assert hits(prompts, "default", 500) > 0.7 * hits(prompts, "optimal", 500)


def test_old_favourites_make_way_for_new_ones():
    rng = random.Random(0)
    old, new = ([fresh() for _ in range(95)] for _ in range(2))
    prompts = rng.choices(old, k=3000) + rng.choices(new, k=2000)
    assert hits(prompts, "default", 500, since=4000) > 0.98 * 5 * 1000
    assert hits(prompts, "hits", 500, since=4000) < 0.2 * 5 * 1000


def test_watching_lru_limits_the_harm_when_hits_start_to_mislead(monkeypatch):
    rng = random.Random(0)
    favourites = [fresh() for _ in range(150)]
    prompts = [prompt for _ in range(1500) for prompt in (rng.choice(favourites), fresh(), fresh())]
    shift = len(prompts)
    pairs = [fresh() for _ in range(700)]
    prompts += [prompt for pair in zip(pairs, pairs[40:], strict=False) for prompt in pair]

    watched = hits(prompts, "default", 500, since=shift)
    assert watched > 0.9 * hits(prompts, "lru", 500, since=shift)
    monkeypatch.setattr(ShadowLRU, "pulls_ahead", lambda *_: False)
    assert watched > hits(prompts, "default", 500, since=shift)


@pytest.mark.parametrize("name", ["default", "lru"])
def test_history_reaches_its_limit_and_no_further(name):
    policy = RetentionPolicy(name, 1024)
    prompts = [fresh(1024) for _ in range(history_limit(1024) // 1024 + 1)]
    for prompt in prompts:
        policy.use(prompt)
        policy.release(prompt[::-1])
        policy.evict(1024)
    policy.use(prompts[0])
    assert policy.stats().num_evicted_asked_again == 0
    policy.use(prompts[1])
    assert policy.stats().num_evicted_asked_again == 1024
