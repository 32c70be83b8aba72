"""Recognises text that an earlier prompt had, where block hashes cannot.

A block's hash covers all that comes before it, so after one changed token the retention policy knows none of the rest.
This keeps a number for a sample of short passages. It keeps no token, and only a metric depends on it.
"""

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from vllm_ascend_cache.scheduling import passages
from vllm_ascend_cache.scheduling.miss_causes import Recalled

# In each of two generations. Together they cover the last 4 to 8 million computed tokens, in about 25 MB.
_MOST_PASSAGES = 1 << 17


class Sample(NamedTuple):
    """Some of a prompt's passages, in their order."""

    places: list[int]
    numbers: list[int]

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Sample":
        numbers = passages.numbers_of(np.frombuffer(array("Q", tokens), np.uint64))
        places = passages.sample(numbers)
        # A run of one token, such as an image's, counts once.
        places = places[np.sort(np.unique(numbers[places], return_index=True)[1])]
        return cls(places.tolist(), numbers[places].tolist())


class SeenText:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        # By a passage's number, what came before its block. By what came before a prompt's last block, that block.
        self._recent: dict[int, object] = {}
        self._older: dict[int, object] = {}

    def clear(self) -> None:
        self._recent, self._older = {}, {}

    def recall(
        self,
        tokens: Sequence[int],
        sample: Sample,
        hashes: Sequence[bytes],
        start: int,
        scope: Hashable,
        remembers: bool,
    ) -> Recalled:
        """About the tokens from `start` on, where a block starts. Prompts of different scopes share nothing."""
        size, salt = self._block_size, hash(scope)
        first, last = start // size, min(len(tokens) // size, len(hashes))
        # For each block from the first to the last, the hash of the block before it.
        befores = [hashes[first - 1] if first else b"", *hashes[first:last]]
        within = slice(bisect_left(sample.places, start), bisect_left(sample.places, (last + 1) * size))
        places, numbers = sample.places[within], [number ^ salt for number in sample.numbers[within]]
        ours = [befores[place // size - first] for place in places]
        theirs = list(map(self._recent.get, numbers, map(self._older.get, numbers)))
        num_changed = _changed(start, places, ours, theirs) if theirs.count(None) < len(theirs) else 0
        recalled = Recalled(self._partial(tokens, start, hash((salt, befores[0]))), num_changed)
        if remembers:
            if len(self._recent) > _MOST_PASSAGES:
                self._recent, self._older = {}, self._recent
            self._recent.update(zip(numbers, ours, strict=True))
            if tail := tuple(tokens[last * size :]):
                self._recent[hash((salt, befores[-1]))] = len(tail), hash(tail)
        return recalled

    def _partial(self, tokens: Sequence[int], start: int, key: int) -> int:
        found = self._recent.get(key) or self._older.get(key)
        is_the_same = isinstance(found, tuple) and hash(tuple(tokens[start : start + found[0]])) == found[1]
        return found[0] if isinstance(found, tuple) and is_the_same else 0


def _changed(start: int, places: list[int], ours: list[bytes], theirs: list[object]) -> int:
    """Up to the last passage that came after another beginning, the share that is known."""
    moved = [place for place, one, other in zip(places, ours, theirs, strict=True) if other not in (None, one)]
    if not moved:
        return 0
    end = max(moved)
    are_known = [other is not None for place, other in zip(places, theirs, strict=True) if place <= end]
    return (end + passages.LENGTH - start) * sum(are_known) // len(are_known)
