"""Prompts of token ids, which need no tokenizer and have an exact length. They are the same in every run."""

import random

# Ordinary tokens in nearly every vocabulary.
_IDS = range(300, 1000)
# Each must have a place among the top 20 logprobs.
_NUM_ANSWERS = 12
_CUE_LENGTH = 3
_CUE = list(_IDS[:_CUE_LENGTH])
_ANSWERS = _IDS[100:400:25]
_FILLER = [token for token in _IDS if token not in _CUE and token not in _ANSWERS]
# So that a hit which ends at a block leaves something to compute.
TAIL_LENGTH = 16
SHORTEST = TAIL_LENGTH + _NUM_ANSWERS * (_CUE_LENGTH + 1)


def filler(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(_FILLER, k=length)


def recall_prompt(length: int) -> list[int]:
    """A prompt whose next token depends on every part of it.

    In ordinary text, a wrong block far from the end hardly moves the next token. Here one cue comes at even
    distances, each time with another answer after it, and once more at the end. A language model then gives each
    answer a share of the probability, and an answer whose block is wrong loses its share.
    """
    tokens = filler(length, seed=length)
    stride = (length - TAIL_LENGTH) // _NUM_ANSWERS
    for index, answer in enumerate(_ANSWERS):
        start = index * stride + (stride - _CUE_LENGTH) // 2
        tokens[start : start + _CUE_LENGTH + 1] = [*_CUE, answer]
    tokens[-_CUE_LENGTH:] = _CUE
    return tokens


def with_wrong_parts(tokens: list[int], num_cached: int) -> list[list[int]]:
    """Three copies, each with other tokens in one sixth of the cached part: early, in the middle, and at its end."""
    width = num_cached // 6
    ends = (num_cached * third // 3 for third in (1, 2, 3))
    return [tokens[: end - width] + filler(width, seed=-end) + tokens[end:] for end in ends]
