"""Grammars, thinking budgets, and which constraint gives way."""

import math

import numpy as np
import pytest
import torch

from rigs.sampling import core, row, tokens
from vllm_ascend_cache.sampling.bitmasks import forbidden, pack
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.thinking import Markers, ThinkingBudgets

LOGITS = torch.tensor([[4.0, 3, 2, 1, 0]]).half()
START, END, NATURAL_END = [10, 11], [12, 13, 14], [14]


@pytest.mark.parametrize("vocab", [1, 31, 32, 33, 100])
def test_each_bit_of_a_mask_is_its_token(vocab):
    masks = [pack([token], vocab + 64) for token in range(vocab)]
    unpacked = forbidden([None, *masks, masks[0]], vocab, torch.device("cpu"))
    assert np.array_equal(~unpacked.numpy(), np.vstack([np.ones(vocab), np.eye(vocab), np.eye(vocab)[0]]))


def test_even_raw_logprobs_are_those_that_the_grammar_leaves():
    report = core().sample(LOGITS, [row(logprob_token_ids=[0, 1, 3])._replace(grammar=pack([1, 3], 5))]).logprobs
    assert report.values[0, 1:].exp().tolist() == pytest.approx([0, 1 / (1 + math.exp(-2)), 1 / (1 + math.exp(2))])


@pytest.mark.parametrize("bias", [None, {4: 1e-3}, {1: -1e30, 2: -1e30}])
@pytest.mark.parametrize(
    ("grammar", "options", "expected"),
    [
        ([2], dict(allowed_token_ids=[1]), 2),
        ([2], dict(bad_words_token_ids=[[2]]), 2),
        ([1, 2], dict(allowed_token_ids=[0], bad_words_token_ids=[[1]]), 2),
        ([1, 2], dict(allowed_token_ids=[2, 3], bad_words_token_ids=[[2]]), 2),
        (None, dict(allowed_token_ids=[2], bad_words_token_ids=[[2]]), 2),
        (None, dict(allowed_token_ids=[2], min_tokens=3, all_stop_token_ids=[2]), 2),
        (None, dict(allowed_token_ids=[1, 2], bad_words_token_ids=[[1]], min_tokens=3, all_stop_token_ids=[2]), 2),
    ],
)
def test_the_weaker_constraint_gives_way_where_no_token_is_left(grammar, options, expected, bias):
    rows = [row(temperature=temperature, logit_bias=bias, **options) for temperature in (0, 1)]
    rows = [one._replace(grammar=grammar and pack(grammar, 5)) for one in rows]
    assert tokens(LOGITS.expand(3, -1), [*rows, row(temperature=0, bad_words_token_ids=[[0]])]) == [
        expected,
        expected,
        1,
    ]


def test_no_bias_undoes_a_mask_that_has_saturated():
    logits = torch.tensor([[-65504.0, 1, 0]]).half()
    assert tokens(logits, [row(temperature=0, logit_bias={0: 1e9})._replace(grammar=pack([1, 2], 3))]) == [1]


def thinking(prompt, output, budget, **options):
    return row(0, len(output), output, thinking_token_budget=budget, **options)._replace(prompt=prompt, request="a")


@pytest.mark.parametrize(
    ("prompt", "output", "budget", "expected"),
    [
        (START, [], 0, 12),
        (START, [1], 2, None),
        (START, [1, 1], 2, 12),
        (START, [1, 1, 12], 2, 13),
        (START, [1, 1, 12, 13], 2, 14),
        (START, [1, 1, *END], 2, None),
        ([*START, 1, 1, 1], [], 2, 12),
        ([10], [11, 1, 1], 2, 12),
        ([11, 10], [1, 1, 1], 2, None),
        (START, [1, *NATURAL_END, 1, 1], 2, None),
        (START, [1, *NATURAL_END, *START, 1], 2, None),
        (START, [1, *NATURAL_END, *START, 1, 1], 2, 12),
        ([], [], 0, None),
    ],
)
def test_reasoning_is_closed_once_its_budget_is_spent(prompt, output, budget, expected):
    at_once, step_by_step = (ThinkingBudgets(Markers(START, END, NATURAL_END)) for _ in range(2))
    for length in range(len(output)):
        step_by_step.forced([thinking(prompt, output[:length], budget)])
    last = [thinking(prompt, output, budget)]
    assert at_once.forced(last) == step_by_step.forced(last) == [expected]


def test_a_rejected_draft_does_not_end_the_reasoning():
    budgets = ThinkingBudgets(Markers(START, END, NATURAL_END))
    assert budgets.forced([thinking(START, output, 2) for output in ([1], [1, 14], [1, 14, 1])]) == [None] * 3
    assert budgets.forced([thinking(START, output, 2) for output in ([1, 5], [1, 5, 12])]) == [12, 13]
    budgets.forget("a")
    assert len(budgets) == 0


def test_the_end_of_reasoning_outranks_all_but_the_grammar():
    sampler = SamplerCore("raw_logprobs", False, lambda count: None, Markers([0], [4], [4]))
    spent = thinking([0], [], 0, allowed_token_ids=[1], bad_words_token_ids=[[4]], logit_bias={4: -100})
    rows = [spent, spent._replace(request="b", grammar=pack([2], 5))]
    assert sampler.sample(LOGITS.expand(2, -1), rows).tokens.tolist() == [4, 2]
