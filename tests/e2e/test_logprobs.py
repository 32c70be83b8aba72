"""Logprobs in all four modes, custom processors and broken logits, on the lookup model."""

import math

import numpy as np
import pytest
import torch

from rigs import harness, lookup
from rigs.sampling import reference
from tests.e2e import workloads

FILTERS = dict(temperature=0.5, top_k=6)
# `test_serve` and `test_speculation` run the other two modes in every test run.
MODES = [pytest.param("raw_logits", marks=harness.full_except_on("0.30")), "processed_logprobs"]
MODES += [pytest.param(mode, marks=pytest.mark.full) for mode in ("raw_logprobs", "processed_logits")]


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def engine(mode, lookup_model, tmp_path_factory):
    options = dict(logprobs_mode=mode, max_logprobs=-1, max_num_batched_tokens=160, skip_tokenizer_init=True)
    if harness.LINE != "0.35":
        options["logits_processors"] = ["tests.e2e.processors:Force", "tests.e2e.processors:Sharpen"]
    env = {"NPU_STANDIN_SATURATE": "1"} if mode == "raw_logits" else {}
    with harness.engine(lookup_model, tmp_path_factory.mktemp(mode), env, **options) as running:
        yield running


def expected_values(previous, mode):
    logits = lookup.TABLE[previous].float()
    probabilities = torch.from_numpy(reference(logits, **FILTERS)).float()
    return {
        "raw_logits": logits,
        "raw_logprobs": logits.log_softmax(0),
        "processed_logits": (logits / FILTERS["temperature"]).masked_fill(probabilities == 0, -math.inf),
        "processed_logprobs": probabilities.log(),
    }[mode]


def prompt_values(previous, mode):
    """Prompts are never processed. vLLM 0.23 reports log-probabilities for them in every mode."""
    return expected_values(previous, "raw_logits" if "logits" in mode and harness.LINE != "0.23" else "raw_logprobs")


def assert_reports(report, token, values, num_best=0, named=()):
    assert {token, *named} <= report.keys() and len(report) <= 1 + num_best + len(named)
    assert [entry.logprob for entry in report.values()] == pytest.approx(values[list(report)].tolist(), abs=1e-4)
    best = sorted((entry.logprob for entry in report.values()), reverse=True)[:num_best]
    assert best == pytest.approx(values.topk(num_best).values.tolist(), abs=1e-4)
    if token not in named:
        assert (values > values[token]).sum() < report[token].rank <= (values >= values[token]).sum()


def test_sampled_tokens_in_one_batch_each_get_the_logprobs_that_they_asked_for(engine, mode):
    asks = [dict(logprobs=0), dict(logprobs=3), dict(logprobs=9), dict(logprob_token_ids=[1024, 0]), dict(logprobs=-1)]
    prompts, _ = workloads.seeded(len(asks))
    options = [dict(seed=seed, max_tokens=6, **FILTERS, **ask) for seed, ask in enumerate(asks)]
    for prompt, each, output in zip(prompts, options, engine.generate(prompts, options), strict=True):
        tokens, reports = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        assert tokens == lookup.answer(prompt, each)
        num_best = lookup.VOCAB if each.get("logprobs") == -1 else each.get("logprobs", 0)
        for previous, token, report in zip([prompt[-1], *tokens[:-1]], tokens, reports, strict=True):
            assert_reports(report, token, expected_values(previous, mode), num_best, each.get("logprob_token_ids", ()))


def test_prompt_logprobs_across_chunks(engine, mode):
    prompts = [*workloads.seeded(3, (150, 400), salt=6)[0], [5, 6], [7]]
    options = [dict(max_tokens=2, prompt_logprobs=count) for count in (0, 2, None, -1, 1)]
    for prompt, each, output in zip(prompts, options, engine.generate(prompts, options), strict=True):
        if (count := each["prompt_logprobs"]) is not None:
            for previous, token, report in zip(prompt[:-1], prompt[1:], output.prompt_logprobs[1:], strict=True):
                assert_reports(report, token, prompt_values(previous, mode), lookup.VOCAB if count == -1 else count)


@pytest.mark.line("0.35")
def test_named_tokens_are_scored_at_each_prompt_position(engine, mode):
    prompt, ids = [5, 6, 7], [[1, 2], [3, 1024]]
    (output,) = engine.generate([prompt], [dict(max_tokens=1, prompt_logprob_token_ids=ids)])
    expected = [prompt_values(previous, mode)[row].numpy() for previous, row in zip(prompt, ids, strict=False)]
    np.testing.assert_allclose(output.prompt_token_id_logprobs, expected, atol=1e-4)


@pytest.mark.line("0.23", "0.30")
def test_custom_processors_run_on_their_side_of_the_temperature(engine):
    options = [dict(seed=1, max_tokens=9, extra_args=extra) for extra in (dict(force=77), dict(sharpen=4))]
    assert engine.tokens([[5], [5]], options) == [[77] * 9, lookup.answer([5], options[1] | dict(temperature=0.25))]


def test_masks_hold_on_a_device_whose_arithmetic_saturates_or_not(engine):
    requests = workloads.every_option()
    assert engine.tokens(*requests) == lookup.answers(*requests)


@pytest.mark.parametrize(
    "option, value",
    [
        ("seed", 2**64),
        ("seed", -(2**63) - 1),
        ("temperature", math.nan),
        ("repetition_penalty", 1e300),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {lookup.VOCAB: 1.0}),
        ("allowed_token_ids", [lookup.VOCAB]),
        ("stop_token_ids", [2**40]),
        ("bad_words", ["no"]),
    ],
    ids=str,
)
def test_a_request_that_would_kill_the_engine_is_refused_by_name(engine, option, value):
    with pytest.raises(Exception, match=option):
        engine.generate([[1]], [{"min_tokens": 1, option: value}])
    assert len(engine.tokens([[1]], [dict(seed=2**64 - 1, max_tokens=2)])[0]) == 2


def test_extreme_values_that_have_a_meaning_are_served(engine):
    best, second = lookup.TABLE[1].float().topk(2).indices.tolist()
    hottest = 1e39 if harness.LINE == "0.23" else 2  # Later lines refuse more than 2 by themselves.
    extras = [dict(temperature=0, logit_bias={best: -math.inf}), dict(temperature=hottest, allowed_token_ids=[9])]
    extras += [dict(logit_bias={9: 1e38}), dict(logit_bias={9: -math.inf}, allowed_token_ids=[9])]
    assert engine.tokens([[1]] * 4, [dict(max_tokens=1, **each) for each in extras]) == [[second], [9], [9], [9]]


def test_broken_rows_give_valid_ids_are_counted_and_spare_their_neighbours(engine, mode):
    """Last, because it spoils the model."""
    prompts, options = workloads.seeded(4, (3, 9), (5, 5), salt=7)
    expected = lookup.answers(prompts, options)
    unused = sorted(set(range(lookup.VOCAB)).difference(*prompts, *expected))
    # Where arithmetic saturates, NaN is an ordinary 0 by the time that the sampler sees it.
    spoilt = dict(zip(unused, ["inf", "-inf", "65504" if mode == "raw_logits" else "nan"], strict=False))
    for token, value in spoilt.items():
        engine.probe("spoil_logits_after", token, value)
    before = engine.metric("vllm:sampler_invalid_rows")
    broken = [each | dict(max_tokens=1) for each in options[:3]]
    tokens = engine.tokens([*([token] for token in spoilt), *prompts], [*broken, *options])
    assert all(0 <= token < lookup.VOCAB for (token,) in tokens[:3]) and tokens[3:] == expected
    assert engine.metric("vllm:sampler_invalid_rows") - before == 3
