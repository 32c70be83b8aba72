from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_ascend_cache.scheduling.admission import DecodeReserve, Group, default_reserve

HELD, NULL = SimpleNamespace(is_null=False), SimpleNamespace(is_null=True)


def request(prompt=10, output=0, max_tokens=1000, in_flight=0):
    lengths = dict(num_prompt_tokens=prompt, num_tokens=prompt + output, num_output_placeholders=in_flight)
    return SimpleNamespace(request_id="a", max_tokens=max_tokens, **lengths)


def attention(num_held, max_growth=1000):
    return Group(10, {"a": [HELD] * num_held}, max_growth)


def test_the_default_is_two_blocks_and_does_not_grow_with_a_hybrid_models_blocks():
    assert [default_reserve(size) for size in (64, 128, 1024)] == [128, 256, 256]


@pytest.mark.parametrize(
    ("growing", "speculative_slots", "horizon"),
    [
        (request(), 0, 30),
        (request(output=5), 0, 35),
        (request(output=5, in_flight=3), 0, 38),
        (request(max_tokens=1), 0, 10),
        (request(output=5, max_tokens=8), 0, 17),
        (request(output=5, max_tokens=8), 4, 21),
        (request(prompt=95), 4, 100),
    ],
)
def test_the_horizon_stops_where_the_request_must(growing, speculative_slots, horizon):
    assert DecodeReserve(20, [], 100, speculative_slots).horizon(growing) == horizon


@pytest.mark.parametrize(
    ("group", "owed"),
    [
        (attention(5), 2),
        (attention(1), 6),
        (attention(9), 0),
        (attention(1, max_growth=3), 3),
        (Group.of_states(10, {"a": [NULL, NULL, HELD]}, 0), 1),
        (Group.of_states(10, {"a": [NULL, HELD, HELD]}, 0), 0),
        (Group.of_states(10, {"a": [NULL, HELD, HELD]}, 1), 1),
        (Group.of_states(100, {"a": [HELD]}, 0), 0),
    ],
)
def test_a_request_is_owed_what_it_lacks_up_to_its_horizon(group, owed):
    assert DecodeReserve(20, [group], 1000).owed_to([request(prompt=50)]) == owed


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 200), st.integers(0, 50), st.integers(0, 3))
def test_a_newcomer_is_owed_the_same_before_and_after_it_starts(prompt, chunk, max_tokens, tokens, drafts):
    num_slots = min(prompt, chunk)
    num_blocks = -(-num_slots // 10)
    states = Group.of_states(10, {"a": [NULL] * (num_blocks - 1) + [HELD] * (1 + drafts)}, drafts)
    reserve = DecodeReserve(tokens, [attention(num_blocks), states], 250, drafts)
    newcomer = request(prompt, max_tokens=max_tokens)
    assert reserve.owed_after(newcomer, num_slots) == reserve.owed_to([newcomer])
