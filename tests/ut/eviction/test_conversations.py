"""What a policy makes of a conversation: its reuse interval, its answers, what it leaves, and its states."""

import itertools
import random

import pytest

from rigs.traffic import Source, coding_agents
from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.eviction.checkpoints import CheckpointRule, end_of_chunk
from vllm_ascend_cache.eviction.learned.reuse import ReuseModel
from vllm_ascend_cache.tools.replay.caches.dense import replay

_ids = itertools.count()


def fresh(length):
    return list(itertools.islice(_ids, length))


def serve(policy, prompt, answer=(), states=(), priority=0):
    """`states` are positions. The state after block `b` has the key `-b`."""
    policy.use(prompt)
    policy.use(answer, is_answer=True)
    policy.prioritize(prompt, priority, 60)
    policy.release([*prompt, *answer][::-1])
    for position in states:
        policy.follow(-prompt[position - 1], prompt[position - 1])


def test_agents_with_paces_of_their_own_gain_from_their_reuse_intervals(monkeypatch):
    prompts = list(itertools.islice(coding_agents(Source(1), num_users=48, first_prompt=8), 4000))
    with_reuse_intervals = sum(replay(prompts, "default", 220))
    assert with_reuse_intervals > 1.3 * sum(replay(prompts, "lru", 220))
    row_of = ReuseModel.row_of
    monkeypatch.setattr(ReuseModel, "row_of", lambda model, kind, reuse_interval: row_of(model, kind, None))
    assert with_reuse_intervals > 1.1 * sum(replay(prompts, "default", 220))


def test_what_a_conversation_has_left_behind_goes_before_older_blocks():
    policy, other, head, dropped = RetentionPolicy("default", 100), fresh(4), fresh(4), fresh(4)
    for prompt in (other, head, head + dropped, head + dropped[:1] + fresh(2)):
        serve(policy, prompt)
    assert policy.evict(3) == dropped[:0:-1]


def test_a_user_is_not_left_behind_by_another_with_the_same_system_prompt():
    policy, older, system, first = RetentionPolicy("default", 100), fresh(4), fresh(4), fresh(2)
    for prompt in (system + fresh(1), system + first, older, system + first + fresh(2), system + fresh(2)):
        serve(policy, prompt)
    assert set(policy.evict(7)).isdisjoint(first)


@pytest.mark.parametrize("sends_answers_back", [False, True])
def test_answers_are_kept_only_if_later_turns_contain_them(sends_answers_back):
    policy, rng, capacity = RetentionPolicy("default", 600), random.Random(0), 600
    chats, cached, answers = [fresh(4) for _ in range(40)], set(), set()
    for _ in range(1500):
        user = rng.randrange(len(chats))
        prompt, answer = (chats[user] if len(chats[user]) < 30 else []) + fresh(2), fresh(4)
        serve(policy, prompt, answer)
        chats[user] = prompt + answer * sends_answers_back
        answers.update(answer)
        cached.update(prompt, answer)
        cached.difference_update(policy.evict(len(cached) - capacity))
    share = len(cached & answers) / len(cached)
    assert share > 0.5 if sends_answers_back else share < 0.1
    policy.use(unfinished := fresh(1), is_answer=True)
    policy.follow("its state", unfinished[0])
    assert (policy.evict(1) == ["its state"]) != sends_answers_back


@pytest.mark.parametrize(("length", "priority", "is_kept"), [(4, 0, False), (4, 50, True), (40, 0, True)])
def test_the_state_of_an_earlier_turn_goes_first_unless_it_is_pinned_or_cheap(length, priority, is_kept):
    policy, older, first = RetentionPolicy("default", 200), fresh(3), fresh(length)
    serve(policy, older, states=[3])
    serve(policy, first, states=[length], priority=priority)
    serve(policy, first + fresh(2), states=[length + 2])
    assert policy.evict(1) == [-older[-1] if is_kept else -first[-1]]


@pytest.mark.parametrize("name", ["lru", "hits"])
@pytest.mark.parametrize(
    ("num_other_readers", "priority", "is_kept"), [(0, 0, False), (0, 50, True), (1, 0, True), (70, 0, True)]
)
def test_a_plain_policy_keeps_two_turns_and_what_is_shared_or_pinned(name, num_other_readers, priority, is_kept):
    policy, older, first = RetentionPolicy(name, 400), fresh(3), fresh(4)
    serve(policy, older, states=[3])
    serve(policy, first, states=[4], priority=priority)
    for _ in range(num_other_readers):
        serve(policy, first + fresh(1), states=[5])
    serve(policy, second := first + fresh(2), states=[6])
    serve(policy, second + fresh(2), states=[8])
    assert policy.evict(2) == ([-older[-1], older[-1]] if is_kept else [-first[-1], -older[-1]])


def test_a_turn_that_left_no_state_keeps_the_earlier_one():
    policy, older, first = RetentionPolicy("default", 200), fresh(3), fresh(4)
    serve(policy, older, states=[3])
    serve(policy, first, states=[4])
    serve(policy, first + fresh(2))
    assert policy.evict(1) == [-older[-1]]


def test_the_state_where_prompts_part_outlasts_the_turns_after_it():
    policy, system, question = RetentionPolicy("default", 200), fresh(3), fresh(2)
    serve(policy, system + fresh(2), states=[5])
    serve(policy, system + question, states=[3, 5])
    serve(policy, system + question + fresh(2), states=[7])
    assert policy.evict(len(policy))[-4:] == [-system[-1], *system[::-1]]


def test_of_prompts_that_are_alike_the_one_whose_state_is_most_of_its_room_goes_first():
    policy, long, short = RetentionPolicy("default", 200), fresh(7), fresh(1)
    serve(policy, long, states=[7])
    serve(policy, short, states=[1])
    assert policy.evict(2) == [-short[0], short[0]]


def test_blocks_that_have_lost_their_state_go_next():
    policy, long, short = RetentionPolicy("default", 200), fresh(7), fresh(1)
    serve(policy, long, states=[7])
    assert policy.evict(2) == [-long[-1], long[-1]]
    serve(policy, short, states=[1])
    serve(policy, fresh(1), states=[1])
    assert policy.evict(6) == long[-2::-1]


def test_a_demoted_key_goes_first_and_an_evicted_one_is_remembered():
    policy = RetentionPolicy("lru", 10)
    serve(policy, [1, 2])
    policy.demote(3)
    assert policy.evict(2) == [3, 2]
    assert [policy.has_seen(key) for key in (1, 2, 4)] == [True, True, False]


@pytest.mark.parametrize(
    ("rule", "request_", "expected"),
    [
        (CheckpointRule(10), (57, 0, 0), {5}),
        (CheckpointRule(10), (7, 0, 0), set()),
        (CheckpointRule(10), (50, 0, 0), {4, 5}),
        (CheckpointRule(10), (57, 1, 3), {1, 3, 5}),
        (CheckpointRule(10), (57, 5, 9), {5}),
        (CheckpointRule(10), (57, 0, 0, True), {4, 5}),
        (CheckpointRule(10, num_lookahead_tokens=1), (50, 0, 2), {2, 4}),
        (CheckpointRule(10, num_dropped_blocks=1), (57, 0, 3), {2, 4}),
        (CheckpointRule(10, num_dropped_blocks=1), (57, 3, 3), {3, 4}),
    ],
)
def test_checkpoints_are_where_a_later_lookup_will_land(rule, request_, expected):
    assert rule.checkpoints(*request_) == expected


@pytest.mark.parametrize(("start", "end", "expected"), [(0, 57, 30), (30, 57, 50), (35, 45, 45), (50, 57, 57)])
def test_a_chunk_stops_at_the_first_checkpoint_on_its_way(start, end, expected):
    assert end_of_chunk(frozenset({3, 5}), 10, start, end) == expected
