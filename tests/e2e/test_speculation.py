"""Speculation changes the speed of an answer, and never its tokens."""

import random
from itertools import pairwise

import pytest
import torch
import transformers as hf

from rigs import harness, lookup
from rigs.tiny_models import HYBRID_OPTIONS
from tests.e2e import sampling_options, workloads

MTP = HYBRID_OPTIONS | dict(enable_prefix_caching=True, max_num_batched_tokens=320, num_gpu_blocks_override=400)
NGRAM = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2)


def mtp(depth, **options):
    return MTP | dict(speculative_config=dict(method="mtp", num_speculative_tokens=depth), **options)


def _accepted_by_position(llm):
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()}
    return [metrics["drafts"].value, *metrics["accepted_tokens_per_pos"].values]


def assert_every_length_of_rollback_occurred(engine):
    counts = engine.run(_accepted_by_position)
    assert all(more > fewer for more, fewer in pairwise([*counts, 0])), counts


@pytest.fixture(
    scope="class",
    params=[
        pytest.param(("hybrid_lookup", mtp(3, async_scheduling=True)), id="mtp_async"),
        pytest.param(
            ("lookup", dict(speculative_config=NGRAM)),
            id="ngram",
            marks=[pytest.mark.line("0.23", "0.30"), harness.full_except_on("0.23")],
        ),
        pytest.param(("hybrid_lookup", mtp(1, async_scheduling=False)), id="mtp_sync", marks=pytest.mark.full),
        pytest.param(("hybrid_lookup", mtp(2, tensor_parallel_size=2)), id="mtp_two_ranks", marks=pytest.mark.full),
        pytest.param(
            ("hybrid_lookup", mtp(2, tensor_parallel_size=2, additional_config={"enable_reduce_sample": True})),
            id="mtp_two_shards",
            marks=[pytest.mark.full, pytest.mark.line("0.23")],
        ),
    ],
)
def engine(request, tmp_path_factory):
    model, options = request.param
    options = options | sampling_options.engine_options(tmp_path_factory.mktemp("tokenizer"))
    directory = request.getfixturevalue(f"{model}_model")
    with harness.engine(directory, tmp_path_factory.mktemp("speculation"), **options) as running:
        yield running


class TestEqualLogits:
    """`lookup.answers` is what `test_reproducibility` gets from engines that do not speculate."""

    def test_seeded_tokens_are_those_without_speculation(self, engine):
        prompts, options = workloads.seeded(24, (5, 500), (10, 40))
        options = [each | dict(temperature=0.3 * (index % 4)) for index, each in enumerate(options)]
        assert engine.tokens(prompts, options) == lookup.answers(prompts, options)

    def test_every_option_sees_the_drafts_before_it(self, engine):
        # Before 0.35, vLLM itself refuses these two with speculation.
        requests = workloads.every_option(with_bias_and_min_p=harness.LINE == "0.35")
        assert engine.tokens(*requests) == lookup.answers(*requests)
        assert_every_length_of_rollback_occurred(engine)

    def test_penalties_bias_and_grammars_give_vllms_logits_after_rejected_drafts(self, engine):
        drafted, accepted, *_ = engine.run(_accepted_by_position)
        sampling_options.check_logits_against_vllms(engine, (5, 300), with_bias=harness.LINE == "0.35")
        now_drafted, now_accepted, *_ = engine.run(_accepted_by_position)
        assert now_drafted - drafted > now_accepted - accepted > 0

    def test_golden_tokens(self, engine):
        sampling_options.check_golden_tokens(engine, with_bias=harness.LINE == "0.35")

    def test_thinking_budgets(self, engine):
        sampling_options.check_thinking_budgets(engine)

    def test_each_token_comes_with_the_logprobs_of_its_own_position(self, engine):
        prompts, _ = workloads.seeded(6, (5, 400), salt=5)
        options = [dict(seed=seed, temperature=0.25, max_tokens=20, logprobs=2) for seed in range(5)]
        options.append(dict(seed=5, temperature=0.25, max_tokens=20, logprob_token_ids=[3, 1000]))
        for prompt, each, output in zip(prompts, options, engine.generate(prompts, options), strict=True):
            tokens, reports = output.outputs[0].token_ids, output.outputs[0].logprobs
            for previous, token, report in zip([prompt[-1], *tokens[:-1]], tokens, reports, strict=True):
                expected = lookup.TABLE[previous].float() / 0.25
                assert {token, *each.get("logprob_token_ids", ())} <= report.keys() and len(report) >= 2
                assert all(entry.logprob == expected[other] for other, entry in report.items())


@pytest.mark.full
def test_the_hybrid_lookup_model_gives_the_same_without_speculation(hybrid_lookup_model, tmp_path):
    requests = workloads.every_option()
    with harness.engine(hybrid_lookup_model, tmp_path, **MTP) as engine:
        assert engine.tokens(*requests) == lookup.answers(*requests)


@pytest.fixture(scope="module")
def greedy_cases(hybrid_model):
    """Prompts and Hugging Face's answers, leaving out those with a near tie that fp16 rounding could tip.

    Blocks hold 256 tokens. Two answers cross into a new block, and the last three prompts need several chunks.
    """
    model = hf.Qwen3_5ForConditionalGeneration.from_pretrained(hybrid_model, dtype=torch.float32)
    options = dict(do_sample=False, max_new_tokens=32, output_logits=True, return_dict_in_generate=True)
    rng, lengths, cases = random.Random(0), [5, 70, 245, 500, 600, 800], []
    while len(cases) < len(lengths):
        prompt = rng.choices(range(lookup.VOCAB), k=lengths[len(cases)])
        result = model.generate(torch.tensor([prompt]), **options)
        best, second = torch.cat(result.logits).topk(2).values.T
        if (best - second).min() > 0.01:
            cases.append((prompt, result.sequences[0, -32:].tolist()))
    return [list(part) for part in zip(*cases, strict=True)]


def greedy(engine, prompts):
    outputs = engine.generate(prompts, [dict(temperature=0, max_tokens=32, ignore_eos=True)] * len(prompts))
    return [list(output.outputs[0].token_ids) for output in outputs], [output.num_cached_tokens for output in outputs]


@pytest.mark.full  # connector/test_hybrid.py judges such an engine in every test run.
@pytest.mark.parametrize("options", [mtp(3, async_scheduling=True), mtp(3, async_scheduling=False)])
def test_mtp_with_prefix_caching_keeps_a_hybrid_models_state_right(hybrid_model, greedy_cases, options, tmp_path):
    prompts, expected = greedy_cases
    with harness.engine(hybrid_model, tmp_path, **options) as engine:
        (cold, _), (warm, cached) = greedy(engine, prompts), greedy(engine, prompts)
        assert cold == warm == expected and any(cached)
        assert harness.LINE == "0.35" or engine.probe("kernel_block_sizes") == [[64, 64]]
        assert_every_length_of_rollback_occurred(engine)
