"""Which tokens the filters keep."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.sampling import core, draws, noise_logits, reference, row, tokens

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)

filters = st.fixed_dictionaries(
    dict(
        temperature=st.sampled_from([0.25, 0.7, 1.0, 2.0]),
        top_k=st.sampled_from([0, 0, 0, -1, 1, 2, 19, 20, 21, 64, 300, 5000, 10**9]),
        top_p=st.sampled_from([1.0, 1.0, 1e-9, 0.1, 0.8, 0.9, 0.999]),
        min_p=st.sampled_from([0.0, 0.0, 0.0, 0.011, 1.0]),
    )
)


@st.composite
def batches(draw):
    """Peaked or flat, with few or many ties, and with none, some or nearly all tokens masked."""
    vocab = draw(st.sampled_from([1, 2, 15, 16, 17, 257, 1025, 4096, 9001, 40_000]))
    options = draw(st.lists(filters, min_size=1, max_size=5))
    logits = noise_logits(draw(st.integers(0, 1000)), len(options), vocab)
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    for each in logits:
        each *= draw(st.sampled_from([0, 0.1, 1, 1, 2]))
        if draw(st.booleans()):
            each.round_()
        masked = rng.random(vocab) < draw(st.sampled_from([0, 0, 0.5, 0.999]))
        masked[rng.integers(vocab)] = False
        each[masked] = -torch.inf
    return logits, options


def kept_sets(logits, options, full_sort=False):
    rows = [row(logprob_token_ids=list(range(logits.shape[1])), **each) for each in options]
    return core("processed_logits", full_sort).sample(logits, rows).logprobs.values[:, 1:].numpy() > -np.inf


def assert_as_the_reference(logits, options, full_sort):
    for each, chosen, kept in zip(logits, options, kept_sets(logits, options, full_sort), strict=True):
        rounding = 2e-6 if chosen.get("top_p", 1) < 1 else 0
        fewest, most = (
            reference(each, **chosen | dict(top_p=chosen.get("top_p", 1) + sign * rounding)) > 0 for sign in (-1, 1)
        )
        assert (kept >= fewest).all() and (kept <= most).all()


@seeded
@given(batches(), st.booleans())
def test_short_sorts_and_the_full_sort_keep_what_the_reference_keeps(batch, full_sort):
    assert_as_the_reference(*batch, full_sort)


@pytest.mark.parametrize("vocab", [151_936, 248_320])
def test_real_vocabularies_at_every_depth(vocab):
    logits = noise_logits(4, vocab).float().expand(6, -1) * torch.tensor([[4], [2.5], [1.8], [1.3], [0.1], [0.0]])
    assert_as_the_reference(logits, [dict(top_p=0.9)] * 5 + [dict(top_k=20, top_p=0.5)], full_sort=False)


@seeded
@given(batches(), st.integers(0, 2**64 - 1))
def test_a_token_is_among_those_kept_and_is_the_one_drawn_alone(batch, seed):
    logits, options = batch
    rows = [row(seed, index, **each) for index, each in enumerate(options)]
    together = tokens(logits, rows)
    assert kept_sets(logits, options)[range(len(rows)), together].all()
    assert logits[range(len(rows)), together].isfinite().all()
    assert together == [tokens(each[None], [one])[0] for each, one in zip(logits, rows, strict=True)]
    assert together[::-1] == tokens(logits.flip(0), rows[::-1])


@seeded
@given(batches(), st.integers(0, 2**64 - 1))
def test_candidates_give_the_token_that_weighing_every_token_gives(batch, seed):
    logits, options = batch
    rows = [row(seed, position, **each) for position in range(4) for each in options]
    assert tokens(logits.repeat(4, 1), rows) == tokens(logits.repeat(4, 1), rows, full_sort=True)


def test_every_tie_is_drawable_however_few_the_candidates():
    logits = torch.zeros(5000)
    logits[7::50] = 1
    assert set(draws(logits, 1500, top_k=1)) == set(range(7, 5000, 50))


def test_top_p_is_taken_of_what_top_k_leaves():
    logits = torch.tensor([[0.3, 0.2, 0.1] + [0.04] * 10]).log()
    assert kept_sets(logits, [dict(top_k=3, top_p=0.75)]).sum() == 2


def test_ties_beyond_the_candidates_count_towards_top_p():
    logits = torch.zeros(1, 50_000)
    logits[0, 7] = 8  # 99% of the best 20, but 6% of everything that ties with the 20th.
    assert kept_sets(logits, [dict(top_k=20, top_p=0.5)]).all()
    assert kept_sets(logits, [dict(top_k=20, top_p=0.05)]).sum() == 1


def test_no_temperature_revives_a_saturated_mask():
    logits = torch.tensor([-65504.0, 1, -65504, 2]).half()
    assert set(draws(logits, 200, temperature=1e6)) == {1, 3}
