import numpy as np
import pytest

from vllm_ascend_cache.scheduling import passages


@pytest.mark.parametrize("vocab", [10, 150_000])
def test_different_passages_have_different_numbers_and_one_in_32_is_sampled(vocab):
    numbers = passages.numbers_of(np.random.default_rng(0).integers(vocab, size=50_000))
    apart = numbers[:: passages.LENGTH]
    assert len(set(apart)) == len(apart)
    assert len(passages.sample(numbers)) == pytest.approx(len(numbers) / 32, rel=0.15)


def test_a_number_is_the_same_wherever_its_passage_stands():
    ids = np.arange(100)
    assert passages.numbers_of(ids)[7:].tolist() == passages.numbers_of(ids[7:]).tolist()
    assert [len(passages.numbers_of(ids[:length])) for length in (0, 1, 15, 16, 17)] == [0, 0, 0, 1, 2]
