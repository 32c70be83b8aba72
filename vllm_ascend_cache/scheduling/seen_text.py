"""Recognises text that an earlier prompt had, where block hashes cannot.

A block's hash covers all that comes before it, so after one changed token the retention policy knows none of the rest.
This keeps a number for a sample of short passages. It keeps no token, and only a metric depends on it.
"""

from array import array
from collections.abc import Hashable, Sequence

import numpy as np

from vllm_ascend_cache.scheduling import passages
from vllm_ascend_cache.scheduling.miss_causes import Recalled

# In each of two generations. Together they cover the last 4 to 8 million computed tokens, in about 25 MB.
_MOST_PASSAGES = 1 << 17


class SeenText:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        # By a passage's number, what came before its block. By what came before a prompt's last block, that block.
        self._recent: dict[int, object] = {}
        self._older: dict[int, object] = {}

    def clear(self) -> None:
        self._recent, self._older = {}, {}

    def recall(
        self, tokens: Sequence[int], hashes: Sequence[bytes], start: int, scope: Hashable, remembers: bool
    ) -> Recalled:
        """About the tokens from `start` on, where a block starts. Prompts of different scopes share nothing."""
        size, salt = self._block_size, hash(scope)
        first, last = start // size, min(len(tokens) // size, len(hashes))
        # For each block from the first to the last, the hash of the block before it.
        befores = [hashes[first - 1] if first else b"", *hashes[first:last]]
        places, numbers = _passages(tokens[start : (last + 1) * size], salt)
        ours = [befores[place // size] for place in places]
        theirs = list(map(self._recent.get, numbers, map(self._older.get, numbers)))
        recalled = Recalled(self._partial(tokens, start, hash((salt, befores[0]))), _changed(places, ours, theirs))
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


def _passages(tokens: Sequence[int], salt: int) -> tuple[list[int], list[int]]:
    """Where the sampled ones start, and their numbers."""
    numbers = passages.numbers_of(np.frombuffer(array("q", tokens), np.int64))
    places = passages.sample(numbers)
    # A run of one token, such as an image's, counts once.
    distinct = dict(zip((numbers[places].view(np.int64) ^ salt).tolist(), places.tolist(), strict=True))
    return list(distinct.values()), list(distinct)


def _changed(places: list[int], ours: list[bytes], theirs: list[object]) -> int:
    """Up to the last passage that came after another beginning, the share that is known."""
    moved = [place for place, one, other in zip(places, ours, theirs, strict=True) if other not in (None, one)]
    if not moved:
        return 0
    end = max(moved)
    are_known = [other is not None for place, other in zip(places, theirs, strict=True) if place <= end]
    return (end + passages.LENGTH) * sum(are_known) // len(are_known)
