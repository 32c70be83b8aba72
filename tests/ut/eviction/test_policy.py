"""The contract of RetentionPolicy, which every policy keeps."""

import math

import pytest

from vllm_ascend_cache.eviction import POLICIES, RetentionPolicy


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("vllm_ascend_cache.eviction.policy.monotonic", clock := Clock())
    return clock


@pytest.fixture(params=POLICIES)
def policy(request, clock):
    return RetentionPolicy(request.param, 10, priority_share=0.5)


def serve(policy, prompt, priority=0, ttl=60):
    """Each letter is a block."""
    policy.use(prompt)
    policy.prioritize(prompt, priority, ttl)
    policy.release(prompt[::-1])


def drain(policy):
    return "".join(policy.evict(len(policy)))


def test_older_prompts_go_first_and_tails_before_heads(policy):
    serve(policy, "abc")
    serve(policy, "xyz")
    assert drain(policy) == "cbazyx"


def test_shared_head_outlives_every_branch(policy):
    for prompt in ("sab", "sxy", "s"):
        serve(policy, prompt)
    assert drain(policy) == "bayxs"


def test_keys_in_use_are_never_evicted(policy):
    serve(policy, "abc")
    policy.use("ab")
    assert policy.evict(5) == ["c"]


@pytest.mark.parametrize(("name", "expected"), [("lru", "ax"), ("hits", "xa"), ("default", "xa")])
def test_hit_outweighs_a_little_recency_except_in_lru(name, expected):
    policy = RetentionPolicy(name, 10)
    for prompt in "aax":
        serve(policy, prompt)
    assert drain(policy) == expected


@pytest.mark.parametrize(("name", "expected"), [("hits", "ax"), ("default", "xa")])
def test_only_default_remembers_a_use_across_eviction(name, expected):
    policy = RetentionPolicy(name, 10)
    serve(policy, "a")
    policy.evict(1)
    serve(policy, "a")
    serve(policy, "x")
    assert drain(policy) == expected


def test_lower_priorities_go_first_and_none_blocks_eviction(policy):
    serve(policy, "ab", priority=90)
    serve(policy, "cd", priority=10)
    serve(policy, "xy")
    assert policy.stats().num_held_by_priority == 4
    assert drain(policy) == "yxdcba"
    assert policy.stats().num_held_by_priority == 0


def test_expired_priority_leaves_no_trace(policy, clock):
    serve(policy, "ab", priority=90, ttl=5)
    serve(policy, "xyz")
    assert policy.evict(1) == ["z"]
    clock.now = 5
    assert policy.priority_of("a") == policy.stats().num_held_by_priority == 0
    assert drain(policy) == "bayx"


def test_renewal_extends_a_priority_and_never_shortens_it(policy, clock):
    serve(policy, "a", priority=5, ttl=10)
    serve(policy, "a", priority=5, ttl=20)
    serve(policy, "a", priority=5, ttl=1)
    clock.now = 19
    assert policy.priority_of("a") == 5
    clock.now = 20
    assert policy.priority_of("a") == 0


def test_short_high_priority_and_long_low_one_do_not_merge(policy, clock):
    serve(policy, "sa", priority=10, ttl=100)
    serve(policy, "sb", priority=90, ttl=1)
    assert policy.priority_of("s") == 90
    clock.now = 2
    assert [policy.priority_of(key) for key in "sab"] == [10, 10, 0]


def test_priority_beyond_its_share_is_taken_from_the_lowest_tails(policy):
    serve(policy, "abcd", priority=10)
    serve(policy, "xyz", priority=20)
    assert [policy.priority_of(key) for key in "abcdxyz"] == [10, 10, 0, 0, 20, 20, 20]
    assert policy.stats().num_held_by_priority == 5


def test_follower_goes_just_before_its_leader(policy):
    policy.use("abc")
    policy.follow("B", "b")
    policy.release("cba")
    serve(policy, "xy")
    policy.follow("C", "c")
    assert drain(policy) == "CcBbayx"


def test_follower_of_a_leader_in_use_is_the_last_resort(policy):
    policy.use("a")
    policy.follow("A", "a")
    serve(policy, "xy")
    assert drain(policy) == "yxA"


def test_follower_shares_its_leaders_priority_and_counts_in_the_share(policy):
    serve(policy, "ab", priority=50)
    policy.follow("B", "b")
    serve(policy, "xy")
    assert (policy.priority_of("B"), policy.stats().num_held_by_priority) == (50, 3)
    assert drain(policy) == "yxBba"


def test_follower_without_a_leader_goes_first(policy):
    serve(policy, "xy")
    serve(policy, "a")
    policy.follow("A", "a")
    policy.discard("a")
    policy.follow("Q", "q")
    assert drain(policy) == "AQyx"


def test_counts_evictions_and_those_asked_for_again(policy):
    serve(policy, "abc")
    policy.evict(2)
    policy.discard("a")
    serve(policy, "ab")
    assert policy.stats()[:2] == (2, 1)


def test_block_spared_by_priority_is_not_counted_as_asked_for_again(policy):
    serve(policy, "a", priority=1)
    serve(policy, "x")
    policy.evict(1)
    serve(policy, "a")
    assert policy.stats()[:2] == (1, 0)


def test_clear_forgets_all_but_the_counters(policy):
    serve(policy, "abc", priority=9)
    policy.evict(1)
    policy.clear()
    assert len(policy) == 0
    serve(policy, "abc")
    assert policy.stats() == (1, 0, 0)


def test_any_hashable_is_a_key(policy):
    keys = [None, 0, b"", ("hash", 1)]
    serve(policy, keys)
    assert policy.evict(4) == keys[::-1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: RetentionPolicy("mru", 1), "default, lru, hits"),
        (lambda: RetentionPolicy("lru", 0), "at least one block"),
        (lambda: RetentionPolicy("lru", 1, priority_share=math.nan), "from 0 to 1"),
        (lambda: RetentionPolicy("lru", 1).prioritize("a", 101, 1), "from 0 to 100"),
    ],
)
def test_bad_argument_names_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
