"""Learning what a step costs from nothing but the times of steps."""

import random

import pytest

from vllm_ascend_cache.scheduling.step_costs import Prices, StepCosts, Work

TRUE = Prices(step=0.05, decode=1e-3, context_token=7e-7, prefill_token=7e-4, attended_token=3e-8)
PROBES = [Work.of_step(4, 20_000, [(start, length)]) for start, length in [(0, 600), (20_000, 300), (50_000, 150)]]


def steps(count):
    rng = random.Random(0)
    for _ in range(count):
        chunks = [(rng.randrange(50_000), rng.randint(32, 600)) for _ in range(rng.randrange(3))]
        yield Work.of_step(rng.randint(1, 8), rng.randrange(60_000), chunks)


def run(costs, seconds_of, count=100, now=0.0):
    for work in steps(count):
        costs.step_starts(now, work)
        costs.step_ends(now := now + seconds_of(work), work)
        costs.prices()
        # An idle engine's time belongs to no step.
        now += 100
    return costs


def assert_learned(costs, tolerance, factor=1):
    assert list(map(costs.prices().of, PROBES)) == pytest.approx([factor * TRUE.of(one) for one in PROBES], tolerance)


def test_it_learns_what_tokens_and_their_context_cost():
    assert_learned(run(StepCosts(0.5), TRUE.of), 0.01)


def test_noise_and_steps_that_were_held_up_change_little():
    rng = random.Random(1)
    costs = run(StepCosts(0.5), lambda work: TRUE.of(work) * rng.uniform(0.9, 1.1) + 30 * (rng.random() < 0.05))
    assert_learned(costs, 0.1)
    assert min(costs.prices()) >= 0


@pytest.mark.parametrize("factor", [0.3, 3])
def test_it_follows_a_change_of_speed(factor):
    costs = run(StepCosts(0.5), TRUE.of)
    assert_learned(run(costs, lambda work: factor * TRUE.of(work), 150, now=1e6), 0.1, factor)


@pytest.mark.parametrize("blocking_share", [0, 0.4, 1])
def test_overlapping_steps_teach_the_same_whether_or_not_their_launch_blocks(blocking_share):
    costs, now, in_flight = StepCosts(0.5), 0.0, None
    for work in steps(100):
        costs.step_starts(now, work)
        now += blocking_share * TRUE.of(work)
        if in_flight:
            costs.step_ends(now := now + (1 - blocking_share) * TRUE.of(in_flight), in_flight)
        in_flight = work
    assert_learned(costs, 0.02)


@pytest.mark.parametrize(("work", "seconds"), [(Work.of_step(4, 1000), 0.1), (None, 1), (PROBES[0], 0)])
def test_there_are_no_prices_until_a_prefill_has_been_timed(work, seconds):
    costs = StepCosts(0.5)
    costs.step_starts(0, work)
    costs.step_ends(seconds, work)
    assert costs.prices() is None


@pytest.mark.parametrize("start", [0, 60_000])
def test_the_longest_chunk_within_a_time_takes_that_time(start):
    assert TRUE.of_chunk(start, TRUE.num_tokens_within(0.4, start)) == pytest.approx(0.4)
