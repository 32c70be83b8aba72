"""The sampler's core under the device's rules, and what a step costs there."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch_npu import simulation

from tests.ut.sampling_support import core, noise_logits, row, tokens
from vllm_ascend_cache.sampling.drafts import verify

VOCAB = 151_936
BOTH = dict(temperature=0.7, top_k=20, top_p=0.8)
MIXED = [{}, BOTH, dict(temperature=0), dict(top_p=0.9), dict(top_k=300, min_p=0.01), dict(top_k=5000, top_p=0.5)]


def cost(logits, options):
    """Of one step, with the same logits in each row."""
    logits, rows = logits.expand(len(options), -1).to("npu"), [row(seed, **each) for seed, each in enumerate(options)]
    with simulation.counting() as counted:
        core().sample(logits, rows)
    return counted


@pytest.mark.parametrize("options", [{}, dict(temperature=0), dict(top_k=50), BOTH, dict(top_p=0.9)], ids=str)
def test_a_step_is_cheap(options):
    one, some, many = (cost(noise_logits(0, VOCAB, spread=6), [options] * count) for count in (1, 32, 128))
    assert one.launches == some.launches == many.launches <= 40
    assert some.bytes_to_device + some.bytes_to_host < 200_000
    assert some.synchronisations == (1 if options == dict(top_p=0.9) else 0)


def test_a_mixed_batch_waits_once_and_only_for_top_p_without_top_k():
    logits = noise_logits(0, VOCAB)
    assert cost(logits, MIXED).synchronisations == 1
    assert cost(logits, [each | dict(logprobs=5) for each in MIXED if each != dict(top_p=0.9)]).synchronisations == 0


def test_verifying_drafts_never_waits():
    drawn = torch.arange(8, dtype=torch.int32).to("npu")
    with simulation.counting() as counted:
        verdict = verify(drawn, drawn[:6], [3, 3], 4)
    assert counted.synchronisations == 0 and verdict.tokens.tolist() == [[0, 1, 2, 3], [4, -1, -1, -1]]


@pytest.mark.parametrize("arithmetic", [nullcontext, simulation.saturating])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 65504])
def test_masks_and_broken_rows_whether_or_not_arithmetic_saturates(arithmetic, value):
    options = [each | dict(logprobs=20, bad_words_token_ids=[[9000]]) for each in MIXED * 3]
    rows = [row(seed, **each) for seed, each in enumerate(options)]
    logits = noise_logits(0, 18, 9001)
    logits[6:12, :-5] = -math.inf
    logits[12:] = value
    with arithmetic():
        drawn, report = core("processed_logprobs").sample(logits.to("npu"), rows)
        drawn, ids = drawn.tolist(), report.token_ids.tolist()
    assert drawn[:12] == tokens(logits[:12], rows[:12]) and all(8996 <= token < 9000 for token in drawn[6:12])
    assert all(0 <= token < 9001 for each in ids for token in each)
    assert all(len(set(each[1:])) == 20 for each in ids[:12])
