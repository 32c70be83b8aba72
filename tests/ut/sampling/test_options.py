"""Greedy rows, bans, logprobs, drafts and broken rows."""

import math

import pytest
import torch

from rigs.sampling import core, noise_logits, reference, row, tokens
from vllm_ascend_cache.sampling.drafts import verify
from vllm_ascend_cache.sampling.logprobs import prompt_logprobs


def test_a_greedy_row_is_its_first_argmax_in_any_company():
    logits = noise_logits(0, 2, 5000)
    logits[0, [900, 3000, 3001]] = 30
    assert tokens(logits, [row(temperature=0), row(temperature=0.7)])[0] == 900
    assert tokens(logits, [row(temperature=0)] * 2) == logits.argmax(1).tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("vocab", [1024, 1025])
@pytest.mark.parametrize("options", [dict(top_k=5, temperature=0.5), dict(bad_words_token_ids=[[3]])], ids=str)
def test_the_callers_logits_are_left_alone(dtype, vocab, options):
    logits = noise_logits(0, 2, vocab + 3).to(dtype)[:, :vocab]
    before = logits.clone()
    tokens(logits, [row(**options)] * 2)
    assert torch.equal(logits, before)


def test_processors_run_on_their_side_of_the_temperature():
    def add_one(logits):
        assert logits.shape == (1, 3)
        return logits + 1

    rows = [row(temperature=0.5, logprob_token_ids=[0, 1, 2])]
    result = core("processed_logits").sample(torch.tensor([[0.0, 1, 2]]), rows, add_one, add_one)
    assert result.logprobs.values[0, 1:].tolist() == [3, 5, 7]


def test_allowed_ids_follow_their_request_from_row_to_row():
    sampler, logits = core(), torch.tensor([4.0, 3, 2, 1])
    a, b, free = (row(temperature=0, allowed_token_ids=ids) for ids in ([2, 3], [1], None))
    for rows, expected in [([a, b, free], [2, 1, 0]), ([free, a, a], [0, 2, 2]), ([free], [0]), ([b], [1])]:
        assert sampler.sample(logits.expand(len(rows), -1), rows).tokens.tolist() == expected


class TestBans:
    LOGITS = torch.tensor([[4.0, 3, 2, 1]])

    @pytest.mark.parametrize("output, expected", [([], 1), ([2], 2), ([2, 3], 1), ([3, 2], 3)])
    def test_a_bad_word_is_stopped_at_its_last_token(self, output, expected):
        words = [[0], [2, 1], [3, 2, 2], [99]]
        assert tokens(self.LOGITS, [row(output=output, temperature=0, bad_words_token_ids=words)]) == [expected]

    def test_stop_tokens_wait_for_min_tokens(self):
        rows = [row(position=at, temperature=0, min_tokens=2, all_stop_token_ids=(0, 1, 99)) for at in range(3)]
        assert tokens(self.LOGITS.expand(4, -1), [*rows, row(temperature=0)]) == [2, 2, 0, 0]

    def test_min_tokens_yields_when_nothing_else_is_allowed(self):
        logits = torch.tensor([[-math.inf, -math.inf, 0, -math.inf], [0, 0, 9, 1]])
        assert tokens(logits, [row(temperature=0, min_tokens=5, all_stop_token_ids=(1, 2))] * 2) == [2, 3]


class TestLogprobs:
    OPTIONS = dict(temperature=0.5, top_k=8)  # noqa: RUF012

    @pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
    @pytest.mark.parametrize("vocab", [12, 1025, 40_000])
    def test_each_mode_reports_its_own_values_and_ranks(self, mode, vocab):
        logits = noise_logits(0, vocab)
        probabilities = torch.from_numpy(reference(logits, **self.OPTIONS))
        expected = {
            "raw_logprobs": logits.double().log_softmax(0),
            "raw_logits": logits,
            "processed_logprobs": probabilities.log(),
            "processed_logits": (logits / 0.5).masked_fill(probabilities == 0, -math.inf),
        }[mode].float()
        drawn, report = core(mode).sample(logits.expand(9, -1), [row(s, logprobs=11, **self.OPTIONS) for s in range(9)])

        assert torch.equal(report.token_ids[:, 0], drawn)
        torch.testing.assert_close(report.values, expected[report.token_ids.long()])
        torch.testing.assert_close(report.values[:, 1:], expected.topk(11).values.expand(9, -1))
        assert all(len(set(ids[1:])) == 11 for ids in report.token_ids.tolist())
        assert report.ranks.tolist() == [(logits >= logits[token]).sum() for token in drawn]

    def test_asking_for_none_but_the_chosen_token_gives_rank_one_to_the_best(self):
        report = core().sample(torch.tensor([[1.0, 5, 2]]), [row(temperature=0, logprobs=0)]).logprobs
        assert report.token_ids.tolist() == [[1]] and report.ranks.tolist() == [1]

    def test_named_tokens_best_tokens_and_all_tokens_share_a_batch(self):
        rows = [row(logprob_token_ids=[0, 2, 0, 2, 0]), row(logprobs=2), row(logprobs=-1), row()]
        report = core("raw_logits").sample(torch.tensor([[1.0, 5, 2, 3]]).expand(4, -1), rows).logprobs
        assert report.values[0, 1:].tolist() == [1, 2, 1, 2, 1]
        assert report.token_ids[1, 1:3].tolist() == [1, 3]
        assert report.token_ids[2, 1:5].tolist() == [1, 3, 2, 0]

    def test_a_long_prompt_is_scored_row_by_row(self):
        logits, given = noise_logits(0, 300, 100), torch.arange(300) % 100
        report = prompt_logprobs(logits, given, 2, "raw_logprobs")
        expected = logits.float().log_softmax(1)
        torch.testing.assert_close(report.values[:, 0], expected[range(300), given])
        torch.testing.assert_close(report.values[:, 1:], expected.topk(2).values)


def test_drafts_are_accepted_up_to_the_first_miss():
    drawn = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12], dtype=torch.int32)
    drafts = torch.tensor([1, 2, 3, 0, 7, 9, -1, 11])
    verdict = verify(drawn, drafts, [3, 0, 2, 3], 5)
    assert verdict.tokens.tolist() == [[1, 2, 3, 4, -1], [5, -1, -1, -1, -1], [6, -1, -1, -1, -1], [9, 10, -1, -1, -1]]
    assert verdict.rows.tolist() == [[0, 1, 2, 3, 3], [4] * 5, [5, 6, 7, 7, 7], [8, 9, 10, 11, 11]]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 65504, -65504])
@pytest.mark.parametrize("options", [{}, dict(temperature=0), dict(top_k=20, top_p=0.8), dict(top_p=0.9)], ids=str)
@pytest.mark.parametrize("vocab", [1025, 9001])
def test_a_broken_row_gives_a_valid_id_is_counted_and_spares_its_neighbours(value, options, vocab):
    logits = noise_logits(0, 4, vocab)
    rows = [row(seed, logprobs=2, **dict(temperature=0.7) | options) for seed in range(4)]
    sound = tokens(logits, rows)
    logits[1] = value
    logits[2, -1] = abs(value)
    counts = []
    sampler = core(report=counts.append)
    drawn, report = sampler.sample(logits, rows)
    sampler.invalid_rows.flush()
    assert report.token_ids.min() >= 0 and report.token_ids.max() < vocab
    assert drawn[[0, 3]].tolist() == [sound[0], sound[3]]
    assert counts == [2]


def test_broken_rows_are_counted_while_their_request_still_runs():
    counts = []
    sampler = core(report=counts.append)
    for _ in range(40):
        sampler.sample(torch.full((1, 8), math.nan), [row()])
    assert 20 <= sum(counts) < 40
    sampler.invalid_rows.flush()
    assert sum(counts) == 40
