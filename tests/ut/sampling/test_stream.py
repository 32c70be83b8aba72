"""The random stream: a function of seed and position, the same in every release."""

import gc
import logging
import weakref
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch

from rigs.sampling import core, draws, noise_logits, row, tokens
from vllm_ascend_cache.sampling.bitmasks import pack
from vllm_ascend_cache.sampling.generators import GeneratorCache
from vllm_ascend_cache.sampling.race import VocabPartition, race
from vllm_ascend_cache.sampling.seeds import SeedSource, as_int64

# Users rely on these. A failure here means that the change is wrong, never that the tokens need updating.
GOLDEN = [
    (1025, 0, {}, [998, 51, 310, 649, 358, 175]),
    (49152, 2**32, {"top_p": 0.9}, [4358, 28937, 18816, 23531, 5477, 28902]),
    (151936, 42, {}, [130129, 87548, 63388, 73208, 44686, 95918]),
    (151936, -7, {"temperature": 0.7, "top_k": 20, "top_p": 0.8}, [30762, 54805, 44848, 11335, 54805, 25487]),
    (248320, 2**64 - 1, {"min_p": 0.01}, [172169, 40035, 9636, 238271, 65603, 54548]),
]


@pytest.mark.parametrize("vocab, seed, options, expected", GOLDEN)
def test_golden_tokens(vocab, seed, options, expected):
    assert draws(noise_logits(0, vocab), len(expected), seed, **options).tolist() == expected


QWEN = dict(temperature=0.7, top_k=20, top_p=0.8)


# These and the next were recorded at 144c3c7, where the penalties, the bias and the grammar's mask were vLLM's own.
@pytest.mark.parametrize(
    "seed, grammar_step, prompt, options, expected",
    [
        (
            1,
            None,
            [30762, 54805],
            dict(repetition_penalty=1.05, **QWEN),
            [69090, 87707, 130817, 110067, 120135, 67955, 90898, 25487],
        ),
        (
            2,
            None,
            [],
            dict(presence_penalty=1.5, frequency_penalty=0.3, **QWEN),
            [130817, 120135, 25487, 30762, 87707, 44848, 34780, 67955],
        ),
        (
            3,
            None,
            [],
            dict(logit_bias={5: 12.5, 54805: -100.0}, **QWEN),
            [110067, 135071, 120135, 25487, 107974, 107974, 11335, 67955],
        ),
        (4, 7, [], QWEN, [18795, 109438, 25487, 18795, 54593, 25487, 121870, 54593]),
        (
            5,
            20_000,
            [],
            dict(top_p=0.95, temperature=3),
            [100000, 140000, 100000, 100000, 140000, 100000, 100000, 80000],
        ),
    ],
)
def test_golden_tokens_with_penalties_a_bias_or_a_grammar(seed, grammar_step, prompt, options, expected):
    logits, sampler, output = noise_logits(0, 151936)[None], core(), []
    grammar = grammar_step and pack(range(0, 151936, grammar_step), 151936)
    first = row(seed, **options)._replace(prompt=prompt, request="a", grammar=grammar)
    for position in range(8):
        fed = partial(torch.tensor, output[-1:] or [0])
        output += sampler.sample(logits, [first._replace(position=position)], inputs=fed).tokens.tolist()
    assert output == expected


@pytest.mark.parametrize(
    "seed, coarsen, options, expected",
    [
        (6, torch.round, QWEN, [142673, 110504, 67955, 134108, 142673, 111487, 123968, 96725]),
        (
            7,
            lambda logits: logits.clamp(max=6),
            dict(top_k=3, top_p=0.9),
            [49584, 116772, 81574, 87161, 53369, 62135, 77004, 133344],
        ),
        (8, torch.round, dict(top_k=50, min_p=0.2), [111487, 26556, 59498, 102848, 83356, 121870, 47253, 44848]),
    ],
)
def test_golden_tokens_with_more_ties_than_k(seed, coarsen, options, expected):
    logits = coarsen(noise_logits(0, 151936))
    assert (logits >= logits.float().topk(options["top_k"]).values[-1]).sum() > options["top_k"]
    assert draws(logits, 8, seed, **options).tolist() == expected


def test_golden_seeds_for_requests_without_one():
    source = SeedSource(engine_seed=0, engine_index=0)
    assert [source.seed_for(name) for name in "ab"] == [1457069304591136084, 1724600753428632683]


def test_every_bit_of_a_seed_counts():
    seeds = [0, *(1 << bit for bit in range(64))]
    assert len({tuple(draws(torch.zeros(1000), 4, seed)) for seed in seeds}) == 65


@pytest.mark.parametrize("seed", [0, 2**63 - 1, 2**63, 2**64 - 1])
def test_a_seed_and_its_signed_twin_are_one(seed):
    assert -(2**63) <= as_int64(seed) < 2**63
    assert (draws(torch.zeros(1000), 4, seed) == draws(torch.zeros(1000), 4, as_int64(seed))).all()


def test_positions_can_be_drawn_in_any_order_and_again():
    logits, sampler, first = torch.zeros(1, 1000), core(), row(5)
    expected = draws(logits[0], 8, seed=5)
    for position in (7, 0, 3, 3, -40, 4):
        token = sampler.sample(logits, [first._replace(position=position)]).tokens.item()
        assert position < 0 or token == expected[position]


def test_a_generator_is_built_once_and_dropped_with_its_request():
    cache, rows = GeneratorCache(), [row(1), row(1), row(2)]
    with mock.patch("numpy.random.Philox", wraps=np.random.Philox) as built:
        assert (cache.exponentials(rows, 9) == cache.exponentials(rows[::-1], 9)[::-1]).all()
    assert built.call_count == len(cache) == 3
    for each in rows:
        cache.discard(each.generator)
    assert len(cache) == 0


def test_the_cache_holds_its_generators_so_that_no_id_is_recycled():
    class Generator:
        def initial_seed(self):
            return 1

    cache, generator = GeneratorCache(), Generator()
    cache.exponentials([row()._replace(generator=generator)], 4)
    alive = weakref.ref(generator)
    del generator
    gc.collect()
    assert alive() is not None
    cache.discard(alive())
    assert alive() is None


@pytest.mark.parametrize("words", list(product([0, 2**32 - 1], repeat=2)))
def test_noise_at_the_very_ends_of_its_range_never_picks_an_impossible_token(words):
    partition = VocabPartition.of(64)
    with mock.patch("vllm_ascend_cache.sampling.generators._Stream.words", return_value=np.resize(words, 20)):
        noise = torch.from_numpy(GeneratorCache().exponentials([row()], 20)).float()
    assert noise.min() > 1e-10 and noise.max() < 23
    weights = torch.zeros(1, 64)
    weights[0, 17:19] = 0.5
    assert race(weights, noise[:, :4], noise[:, 4:], partition).item() in (17, 18)


def test_logprobs_and_the_full_sort_leave_the_tokens_alone():
    logits, options = noise_logits(1, 64, 9001), dict(temperature=0.7, top_k=20, top_p=0.8)
    plain = tokens(logits, [row(seed, **options) for seed in range(64)])
    with_logprobs = [row(seed, logprobs=2, **options) for seed in range(64)]
    assert plain == tokens(logits, with_logprobs, mode="processed_logprobs", full_sort=True)


def test_given_seeds_last_as_long_as_their_request_and_are_logged(caplog):
    source = SeedSource(7, 0)
    with mock.patch.object(logging.getLogger("vllm"), "propagate", True), caplog.at_level("DEBUG", "vllm.ascend_cache"):
        seed = source.seed_for("a")
    assert str(seed) in caplog.text
    assert source.seed_for("b") != seed == source.seed_for("a")
    source.forget("a")
    assert len(source) == 1 and source.seed_for("a") != seed


def test_given_seeds_follow_the_engine_and_not_the_request_id():
    assert SeedSource(7, 0).seed_for("a") == SeedSource(7, 0).seed_for("b")
    assert len({SeedSource(*engine).seed_for("a") for engine in [(7, 0), (7, 1), (8, 0)]}) == 3
