"""Sharing out a step, and where a shortened chunk ends."""

from hypothesis import given
from hypothesis import strategies as st

from vllm_ascend_cache.scheduling.step_costs import Prices, Work
from vllm_ascend_cache.scheduling.step_plan import SHORTEST_CHUNK, StepPlan, shortened

PRICES = Prices(step=0.05, decode=0.01, context_token=0, prefill_token=1e-3, attended_token=0)


def bounded(seconds, num_decodes):
    plan = StepPlan(2048)
    plan.limit_time(seconds, PRICES, Work.of_step(num_decodes, 0))
    return plan


def test_a_share_is_kept_from_a_prefill_that_is_served_earlier():
    plan = StepPlan(256)
    assert plan.reserve("hit", 512, 8)
    assert not plan.reserve("cold", 0, 4000)
    assert plan.offer("cold", 0, 256) == 248
    plan.take("cold", 0, 248)
    assert plan.offer("hit", 512, 8) == 8


def test_what_one_leaves_of_its_share_goes_to_the_next():
    plan = StepPlan(256)
    plan.reserve("first", 0, 4000)
    assert plan.offer("other", 0, 4000) == 0
    plan.offer("first", 0, 256)
    plan.take("first", 0, 128)
    assert plan.offer("other", 0, 4000) == 128


def test_prefills_get_the_time_that_decoding_leaves():
    plan = bounded(0.5, num_decodes=5)
    assert plan.reserve("short", 0, 100)
    assert plan.offer("long", 0, 4000) == 300


def test_a_prefill_advances_where_decoding_alone_is_over_the_bound():
    assert bounded(0.5, num_decodes=195).offer("long", 0, 4000) == 500
    assert bounded(1e-6, num_decodes=1).offer("long", 0, 4000) == SHORTEST_CHUNK
    assert StepPlan(-3).offer("long", 0, 4000) == 1


@given(st.integers(0, 600), st.integers(1, 600), st.sampled_from([None, 16, 128]), st.booleans())
def test_a_shortened_chunk_passes_the_end_of_a_state_block_only_from_one_end_to_another(start, most, size, must):
    end = start + shortened(start, most, size, must)
    assert start <= end <= start + most
    assert end > start or (size and not must)
    if size and end > start and start // size != (end - 1) // size:
        assert start % size == end % size == 0
