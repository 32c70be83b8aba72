"""The draw has exactly the distribution of a float64 reference. Seeds are fixed, and were never tuned."""

import numpy as np
import pytest
import torch
from scipy import stats

from rigs.sampling import core, draws, noise_logits, reference, row
from vllm_ascend_cache.sampling.drafts import PLACEHOLDER, verify

FILTERS = [
    {},
    dict(temperature=0.5),
    dict(temperature=2.0),
    dict(top_k=20),
    dict(top_k=100, temperature=1.5),
    dict(top_p=0.9),
    dict(min_p=0.02),
    dict(temperature=0.7, top_k=20, top_p=0.8),
    dict(temperature=1.3, top_k=50, top_p=0.95, min_p=0.05),
]


def assert_fits(drawn, probabilities):
    counts, expected = np.bincount(drawn, minlength=len(probabilities)), probabilities * len(drawn)
    assert not counts[probabilities == 0].any()
    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    observed, wanted = counts[common], expected[common]
    if rare.any():
        observed, wanted = np.append(observed, counts[rare].sum()), np.append(wanted, expected[rare].sum())
    assert len(observed) > 1 and stats.chisquare(observed, wanted).pvalue > 1e-4


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_draws_fit_the_reference(options):
    logits = noise_logits(1, 700, spread=2)
    assert_fits(draws(logits, 20_000, **options), reference(logits, **options))


def test_consecutive_seeds_fit_as_well_as_consecutive_positions():
    logits = noise_logits(2, 50, spread=1)
    drawn = core().sample(logits.expand(10_000, -1), [row(seed) for seed in range(10_000)]).tokens
    assert_fits(drawn.numpy(), reference(logits))


def test_consecutive_positions_are_independent():
    drawn = draws(torch.zeros(20), 40_000)
    assert_fits(drawn[::2] * 20 + drawn[1::2], np.full(400, 1 / 400))


@pytest.mark.parametrize("options", [{}, dict(top_k=1500), dict(top_p=0.999)], ids=str)
def test_a_long_thin_tail_gets_its_share(options):
    logits = torch.linspace(-11.5, -12.5, 2000)
    logits[1234] = 0
    probabilities, count = reference(logits, **options), 20_000
    tail = 1 - probabilities[1234]
    in_tail = (draws(logits, count, **options) != 1234).sum()
    assert abs(in_tail - count * tail) < 4 * (count * tail * (1 - tail)) ** 0.5


@pytest.mark.parametrize("options", [{}, dict(temperature=0.7, top_k=4, top_p=0.9)], ids=str)
def test_verified_drafts_leave_the_distribution_of_each_position_as_it_is(options):
    logits, count = noise_logits(3, 3, 12, spread=1), 10_000
    drafts = logits[:2].argmax(1)
    first = row(**options)
    rows = [first._replace(position=position) for position in range(3 * count)]
    drawn = core().sample(logits.repeat(count, 1), rows).tokens
    verdict = verify(drawn, drafts.repeat(count), [2] * count, 3).tokens.numpy()

    for column in range(3):
        reached = verdict[:, column] != PLACEHOLDER
        assert (reached == (verdict[:, :column] == drafts[:column].numpy()).all(1)).all()
        assert_fits(verdict[reached, column], reference(logits[column], **options))
