from types import SimpleNamespace

import pytest

from rigs.mocks import in_place_of_vllm
from vllm_ascend_cache.metrics.prefill_speed import PrefillSpeed


def run_alone(speed, num_tokens, seconds):
    speed.step_starts(100)
    speed.step_ends(100 + seconds, num_tokens)


def test_steps_that_overlap_are_timed_together():
    speed = PrefillSpeed()
    speed.step_starts(0)
    speed.step_starts(0.1)
    # The first one's result is taken only when the second has run too.
    speed.step_ends(2.1, 100)
    speed.step_ends(2.1, 2000)
    assert speed.seconds_per_token == pytest.approx(0.001)


def test_an_engine_that_never_rests_has_a_speed_too():
    speed = PrefillSpeed()
    speed.step_starts(0)
    for second in range(1, 40):
        speed.step_starts(second - 0.5)
        speed.step_ends(second, 1000)
    assert speed.seconds_per_token == pytest.approx(0.001)


def test_the_fixed_cost_of_small_steps_hardly_counts_and_old_steps_are_forgotten():
    speed = PrefillSpeed()
    run_alone(speed, 2000, 2)
    for _ in range(10):
        run_alone(speed, 64, 0.2)
    assert speed.seconds_per_token == pytest.approx(0.001, rel=0.03)
    for _ in range(100):
        run_alone(speed, 2000, 4)
    assert speed.seconds_per_token == pytest.approx(0.002, rel=0.01)


def test_hits_are_priced_once_at_the_speed_of_prefill_steps_alone(monkeypatch):
    with in_place_of_vllm("0.35"):
        from vllm_ascend_cache.adapters.scheduler import saved_time
    clock, published = SimpleNamespace(now=0), []
    monkeypatch.setattr(saved_time, "time", SimpleNamespace(monotonic=lambda: clock.now))
    hit = SimpleNamespace(num_local_cached_tokens=100, num_external_cached_tokens=300)
    request = SimpleNamespace(prefill_stats=hit, num_preemptions=0)
    scheduler = SimpleNamespace(requests={"hit": request}, num_spec_tokens=2)
    meter = saved_time.SavedTimeMeter(scheduler, SimpleNamespace(publish=published.append))

    def step(sizes, seconds, new=()):
        output = SimpleNamespace(
            scheduled_new_reqs=[SimpleNamespace(req_id=name) for name in new],
            num_scheduled_tokens=dict(enumerate(sizes)),
            total_num_scheduled_tokens=sum(sizes),
        )
        meter.step_starts(output)
        clock.now += seconds
        meter.step_ends(output)

    step([10], 5, new=["hit"])
    step([3] * 64, 5)
    assert published == [(0, 0)]
    step([1000], 10)
    assert published[-1] == pytest.approx((1, 3))
    step([10], 5, new=["hit"])
    request.num_preemptions = 1
    step([10], 5, new=["hit"])
    assert published[-1] == pytest.approx((2, 6))
