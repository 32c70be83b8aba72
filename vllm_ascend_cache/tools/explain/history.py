"""Finds a prompt's predecessor among the earlier prompts of its scope, and what a change since then has cost."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from vllm_ascend_cache.scheduling import passages
from vllm_ascend_cache.tools.explain.outline import Outline

# A template's own marks can be this long, and they come again in any prompt.
FEWEST_LOST_TOKENS = 64
_NUM_CANDIDATES = 4
_TOKENS_PER_PREFIX = 32


class Prompt(NamedTuple):
    line: int
    tokens: np.ndarray
    outline: Outline
    # The numbers of its sampled passages, each once.
    sampled: np.ndarray

    @classmethod
    def of(cls, line: int, tokens: np.ndarray, outline: Outline) -> "Prompt":
        numbers = passages.numbers_of(tokens)
        return cls(line, tokens, outline, np.unique(numbers[passages.sample(numbers)]))


class Loss(NamedTuple):
    prompt: Prompt
    predecessor: Prompt
    # Of the first token in which the two differ.
    position: int
    # Those that the predecessor had too, after the longest prefix that any earlier prompt had.
    num_tokens: int


class History:
    """The predecessor is the earlier prompt that shares the most text, wherever that stands."""

    def __init__(self) -> None:
        self._prompts: list[Prompt] = []
        # The index of the latest prompt that had a passage, and of the latest that had a prefix.
        self._with_passage: dict[int, int] = {}
        self._with_prefix: dict[int, int] = {}

    def add(self, prompt: Prompt, is_stored: bool) -> tuple[int, Loss | None]:
        """Returns the length of the longest prefix that an earlier prompt had, too."""
        numbers, prefixes = prompt.sampled.tolist(), _prefixes(prompt.tokens)
        votes = Counter(index for index in map(self._with_passage.get, numbers) if index is not None)
        indices = {index for index, _ in votes.most_common(_NUM_CANDIDATES)}
        indices.update([index for index in map(self._with_prefix.get, prefixes) if index is not None][-1:])
        indices.update(range(len(self._prompts))[-1:])
        compared = self._compare(prompt, indices) if indices else (0, None)
        if is_stored:
            self._with_passage.update(dict.fromkeys(numbers, len(self._prompts)))
            self._with_prefix.update(dict.fromkeys(prefixes, len(self._prompts)))
            self._prompts.append(prompt)
        return compared

    def _compare(self, prompt: Prompt, indices: set[int]) -> tuple[int, Loss | None]:
        lengths = {index: _common_length(prompt.tokens, self._prompts[index].tokens) for index in indices}

        def likeness(index: int) -> tuple[int, int, int]:
            shared = np.intersect1d(prompt.sampled, self._prompts[index].sampled, assume_unique=True)
            return len(shared), lengths[index], index

        best, longest = max(indices, key=likeness), max(lengths.values())
        predecessor, position = self._prompts[best], lengths[best]
        num_lost = _num_repeated(prompt.tokens[longest:], predecessor.tokens[position:])
        return longest, Loss(prompt, predecessor, position, num_lost) if num_lost >= FEWEST_LOST_TOKENS else None


def _prefixes(tokens: np.ndarray) -> list[int]:
    data, step, prefixes = tokens.tobytes(), _TOKENS_PER_PREFIX * tokens.itemsize, [0]
    for end in range(step, len(data) + 1, step):
        prefixes.append(hash((prefixes[-1], data[end - step : end])))
    return prefixes[1:]


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _num_repeated(tokens: np.ndarray, earlier: np.ndarray) -> int:
    """How many of `tokens` lie in a passage that `earlier` has."""
    if min(len(tokens), len(earlier)) < FEWEST_LOST_TOKENS:
        return 0
    ours, theirs = passages.numbers_of(tokens), np.sort(passages.numbers_of(earlier))
    starts = np.flatnonzero(theirs.take(theirs.searchsorted(ours), mode="clip") == ours)
    return int(np.diff(starts, append=len(tokens)).clip(max=passages.LENGTH).sum())
