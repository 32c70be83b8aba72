"""A processor that runs after the masks, and the report of the tokens that could have been drawn."""

import math

import pytest
import torch

from rigs.sampling import core, noise_logits, row, tokens
from vllm_ascend_cache.sampling import bitmasks
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.thinking import Markers

VOCAB = 100


def prefer_42(logits):
    logits.fill_(-math.inf)
    logits[:, 42], logits[:, 43] = 1000, 0
    return logits


def test_it_sees_the_masks_and_changes_neither_the_logits_nor_an_untouched_draw():
    logits, seen = noise_logits(1, 2, VOCAB).float(), []
    rows, before = [row(1, allowed_token_ids=[3, 4]), row(2, top_k=5)], logits.clone()
    drawn = core().sample(logits, rows, after_masks=lambda values: seen.append(values.clone()) or values).tokens
    assert seen[0][0].isfinite().nonzero().flatten().tolist() == [3, 4]
    assert drawn.tolist() == tokens(logits, rows)
    assert core().sample(logits[1:], rows[1:], after_masks=prefer_42).tokens.tolist() == [42]
    assert torch.equal(logits, before)


def test_a_grammar_and_the_forced_end_of_reasoning_hold_against_it():
    sampler = SamplerCore("raw_logprobs", False, lambda count: None, Markers([7], [8], [8]))
    rows = [row(), row()._replace(grammar=bitmasks.pack([5, 43], VOCAB))]
    rows.append(row(thinking_token_budget=0)._replace(prompt=[7], request="thinks"))
    assert sampler.sample(noise_logits(1, 3, VOCAB), rows, after_masks=prefer_42).tokens.tolist() == [42, 43, 8]


@pytest.mark.parametrize("masked", [-math.inf, -65504])
@pytest.mark.parametrize("temperature", [0.1, 50])
def test_the_tokens_kept_are_within_top_k_and_not_masked(masked, temperature):
    logits, kept = torch.arange(VOCAB).half().repeat(2, 1), []
    logits[1, 2:] = masked
    core().sample(logits, [row(temperature=temperature, top_k=3)] * 2, report_kept=kept.append)
    assert [one.nonzero().flatten().tolist() for one in kept[0]] == [[97, 98, 99], [0, 1]]
