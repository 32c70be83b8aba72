"""Random calls against a plain model of which keys are where."""

import gc
import random
import sys
import types

import pytest

from vllm_ascend_cache.eviction import POLICIES, RetentionPolicy, order
from vllm_ascend_cache.eviction.learned import order as learned


@pytest.fixture(autouse=True)
def short_history(monkeypatch):
    for module in (order, learned):
        monkeypatch.setattr(module, "history_limit", lambda capacity: 2 * capacity)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("seed", range(4))
def test_keys_add_up_under_any_calls(name, seed, monkeypatch):
    rng = random.Random(seed)
    now = 0
    monkeypatch.setattr("vllm_ascend_cache.eviction.policy.monotonic", lambda: now)
    policy = RetentionPolicy(name, 16, priority_share=0.5)
    idle, in_use, num_evictions = set(), set(), 0
    for _ in range(4000):
        keys = rng.choices(range(60), k=rng.randint(0, 12))
        action = rng.choices(["use", "release", "evict", "follow", "prioritize", "discard"], [6, 8, 4, 3, 2, 1])[0]
        if action == "use":
            policy.use(keys)
            idle.difference_update(keys)
            in_use.update(keys)
        elif action == "release":
            policy.release(keys)
            idle.update(in_use.intersection(keys))
            in_use.difference_update(keys)
        elif action == "evict":
            victims = policy.evict(len(keys))
            assert len(victims) == len(idle.intersection(victims)) == min(len(keys), len(idle))
            idle.difference_update(victims)
            num_evictions += len(victims)
        elif action == "follow" and len(keys) > 1:
            policy.follow(keys[0], keys[1])
            in_use.discard(keys[0])
            idle.add(keys[0])
        elif action == "prioritize":
            policy.prioritize(keys, rng.choice([1, 50, 100]), rng.randint(0, 80))
        elif action == "discard":
            policy.discard(keys)
            idle.difference_update(keys)
            in_use.difference_update(keys)
        now += 1
        stats = policy.stats()
        assert (len(policy), stats.num_evictions) == (len(idle), num_evictions)
        assert stats.num_held_by_priority == sum(policy.priority_of(key) > 0 for key in idle | in_use) <= 8


def serve_branching_prompts(policy, capacity, num_requests, rng, cached):
    """A key is the path to its block. Yields each evicted key."""
    prompts = [[]]
    for number in range(num_requests):
        base = rng.choice(prompts)
        prompt = base[: rng.choice([len(base), rng.randint(0, len(base))])][:12]
        for _ in range(rng.randint(0, 4)):
            prompt.append((*prompt[-1], number) if prompt else (number,))
        prompts = [*prompts[-60:], prompt]
        missing = [key for key in prompt if key not in cached]
        policy.use([key for key in prompt if key in cached])
        for victim in policy.evict(len(cached) + len(missing) - capacity):
            cached.remove(victim)
            yield victim
        for key in missing:
            policy.use([key])
            cached.add(key)
        if rng.random() < 0.2:
            policy.prioritize(prompt, rng.choice([10, 90]), rng.choice([3, 40, 1e9]))
        policy.release(prompt[::-1])


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("share", [0, 0.5])
def test_no_block_is_evicted_before_one_that_continues_it(name, share, monkeypatch):
    cached = set()
    ticks = iter(range(10**9))
    monkeypatch.setattr("vllm_ascend_cache.eviction.policy.monotonic", lambda: next(ticks))
    policy = RetentionPolicy(name, 40, priority_share=share)
    for victim in serve_branching_prompts(policy, 40, 2500, random.Random(0), cached):
        assert not any(key[:-1] == victim for key in cached)
    assert policy.stats().num_evictions > 5000


def deep_size(root):
    seen, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type | types.FunctionType | types.ModuleType):
            seen[id(item)] = sys.getsizeof(item)
            pending += gc.get_referents(item)
    return sum(seen.values())


@pytest.mark.parametrize("name", POLICIES)
def test_memory_does_not_grow_with_the_traffic(name):
    sizes = []
    for num_requests in (600, 6000):
        policy = RetentionPolicy(name, 100)
        list(serve_branching_prompts(policy, 100, num_requests, random.Random(0), set()))
        sizes.append(deep_size(policy))
    assert sizes[1] < 1.5 * sizes[0]


@pytest.mark.parametrize("name", POLICIES)
def test_a_request_touches_as_few_keys_in_a_large_pool_as_in_a_small_one(name):
    num_touches = 0

    class Key:
        def __hash__(self):
            nonlocal num_touches
            num_touches += 1
            return id(self)

    def touches_of_worst_request(capacity):
        policy = RetentionPolicy(name, capacity)
        worst = 0
        for _ in range(4 * capacity // 10):
            before = num_touches
            prompt = [Key() for _ in range(10)]
            policy.evict(len(policy) + 10 - capacity)
            policy.use(prompt)
            policy.release(prompt[::-1])
            worst = max(worst, num_touches - before)
        return worst

    assert 0 < touches_of_worst_request(3000) <= touches_of_worst_request(100)
