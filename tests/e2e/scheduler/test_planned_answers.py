"""Prompts that overtake each other, pause, and are cut inside blocks get the answers of a cold engine."""

import random
from collections import defaultdict
from unittest import mock

import pytest
from prometheus_client import REGISTRY

from rigs import harness, tiny_models
from tests.e2e.test_speculation import mtp

# Every step is over this bound, so a prompt gets the shortest chunk while another request decodes.
ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ASCEND_CACHE_MAX_STEP_SECONDS": "1e-6"}
DENSE = dict(enable_prefix_caching=True, max_num_batched_tokens=320, async_scheduling=True)
ENGINES = [
    pytest.param("hybrid", mtp(2, async_scheduling=True), id="hybrid_mtp_async"),
    pytest.param("hybrid", mtp(1, async_scheduling=False), id="hybrid_mtp_sync", marks=pytest.mark.full),
    pytest.param("hybrid", DENSE | tiny_models.HYBRID_OPTIONS, id="hybrid", marks=pytest.mark.full),
    pytest.param("dense", DENSE, id="dense", marks=pytest.mark.full),
    pytest.param("dense", DENSE | dict(enforce_eager=False, max_num_seqs=4), id="graphs", marks=pytest.mark.full),
]


def tokens(seed, length):
    return random.Random(seed).choices(range(tiny_models.VOCAB), k=length)


def answer_of(output):
    (one,) = output.outputs
    logprobs = [row[token].logprob for token, row in zip(one.token_ids, one.logprobs, strict=True)]
    rows = zip(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:], strict=False)
    return list(one.token_ids), logprobs + [row[token].logprob for token, row in rows]


def serve(llm, requests):
    """Each request comes three steps after the one before. Returns their outputs, and each step's tokens."""
    from vllm import SamplingParams

    engine, outputs, steps = llm.llm_engine, [], []
    scheduler = engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule

    def recording(*args):
        step = schedule(*args)
        steps.append({name.partition("-")[0]: count for name, count in step.num_scheduled_tokens.items()})
        return step

    with mock.patch.object(scheduler, "schedule", recording):
        for name, (prompt, options) in requests.items():
            params = SamplingParams(**dict(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True) | options)
            engine.add_request(name, {"prompt_token_ids": prompt}, params)
            for _ in range(3):
                outputs += engine.step() if engine.has_unfinished_requests() else []
        while engine.has_unfinished_requests():
            outputs += engine.step()
    return {output.request_id: output for output in outputs if output.finished}, steps


def serve_cold(llm, requests):
    answers = {}
    for name, request in requests.items():
        assert llm.reset_prefix_cache()
        answers[name] = answer_of(serve(llm, {name: request})[0][name])
    return answers


def bound_steps_as_a_server_does(llm):
    from vllm_ascend_cache.scheduling.step_costs import Prices, StepCosts

    planner = llm.llm_engine.engine_core.engine_core.scheduler.planner
    assert planner._costs is None, "LLM() must not bound its steps"
    planner._costs = StepCosts(1e-6)
    # A tiny model's tokens can seem to be free, beside the fixed cost of a step.
    planner._costs.prices = lambda: Prices(step=1, decode=0, context_token=0, prefill_token=1, attended_token=0)


def seconds_waited(_):
    """`LLM.get_metrics` would round them down."""
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return {one.labels["cause"]: one.value for one in samples if one.name == "vllm:first_token_wait_seconds_total"}


@pytest.mark.parametrize(("model", "options"), ENGINES)
def test_answers_under_the_planners_chunks_are_those_of_a_cold_engine(model, options, request, tmp_path):
    long = tokens("long", 560)
    mixed = {
        "reader": (tokens("reader", 20), dict(max_tokens=30)),
        "long": (long, {}),
        "scored": (tokens("scored", 150), dict(prompt_logprobs=0) if model == "dense" else {}),
        "short": (tokens("short", 40), {}),
    }
    # It hits the states that the cut chunks have left.
    later = {"later": (long + tokens("later", 30), {})}
    with harness.engine(request.getfixturevalue(f"{model}_model"), tmp_path, ENV, **options) as engine:
        engine.run(bound_steps_as_a_server_does)
        outputs, steps = engine.run(serve, mixed)
        outputs |= engine.run(serve, later)[0]
        expected = engine.run(serve_cold, mixed | later)
        waits = engine.run(seconds_waited)

    chunks = defaultdict(dict)
    for index, step in enumerate(steps):
        for name, count in step.items():
            chunks[name][index] = count
    assert max(chunks["short"]) < max(chunks["long"]) > max(chunks["scored"]), "nobody has overtaken"
    assert max(chunks["long"]) - min(chunks["long"]) >= len(chunks["long"]), "the long prompt has not paused"
    assert next(iter(chunks["long"].values())) < 128, "no chunk has ended inside a block"
    assert outputs["later"].num_cached_tokens >= 256
    assert min(waits["turn"], waits["compute"]) > 0
    for name, (token_ids, logprobs) in expected.items():
        assert answer_of(outputs[name]) == (token_ids, pytest.approx(logprobs, abs=0.02)), name
