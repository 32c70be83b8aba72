"""`thinking_token_budget`: reasoning that has used up its budget is closed, one token of the end marker at a time."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vllm_ascend_cache.sampling.rows import Row


class Markers(NamedTuple):
    start: Sequence[int]
    # What is forced. It may begin with a phrase that leads over to the answer.
    end: Sequence[int]
    # What the model writes when it stops by itself.
    natural_end: Sequence[int]


class _Scan(NamedTuple):
    """How much of the prompt and the output has been read, and where the last marker of each kind in it finishes."""

    length: int = 0
    start: int = 0
    end: int = 0


class ThinkingBudgets:
    """As in vLLM, reasoning in the prompt counts too, and each new start marker has the whole budget."""

    def __init__(self, markers: Markers | None) -> None:
        self._markers = markers
        self._scans: dict[Hashable, _Scan] = {}

    def __len__(self) -> int:
        return len(self._scans)

    def forget(self, request: Hashable) -> None:
        self._scans.pop(request, None)

    def forced(self, rows: Sequence[Row]) -> list[int | None]:
        """For each row, the token that it must give, if any."""
        tokens: list[int | None] = [None] * len(rows)
        latest: dict[Hashable, _Scan] = {}
        for index, row in enumerate(rows):
            if not self._markers or (budget := row.options.thinking_token_budget) is None or row.position < 0:
                continue
            scan = _advance(latest.get(row.request) or self._scans.get(row.request, _Scan()), row, self._markers)
            if row.request not in latest:
                self._scans[row.request] = scan  # Its later rows hold drafts, which may be rejected.
            latest[row.request] = scan
            if scan.start > scan.end and scan.length - scan.start >= budget:
                tokens[index] = _next_of(list(self._markers.end), _since(scan.length - len(self._markers.end), row))
        return tokens


def _advance(scan: _Scan, row: Row, markers: Markers) -> _Scan:
    first = max(0, scan.length - max(map(len, markers)))
    tokens = np.array(_since(first, row), np.int64)

    def last_finish(marker: Sequence[int]) -> int:
        if len(tokens) < len(marker):
            return 0
        (found,) = (sliding_window_view(tokens, len(marker)) == marker).all(1).nonzero()
        return first + int(found[-1]) + len(marker) if len(found) else 0

    end = max(scan.end, last_finish(markers.end), last_finish(markers.natural_end))
    return _Scan(first + len(tokens), max(scan.start, last_finish(markers.start)), end)


def _since(first: int, row: Row) -> list[int]:
    return [*row.prompt[max(0, first) :], *row.output[max(0, first - len(row.prompt)) :]]


def _next_of(marker: list[int], tail: list[int]) -> int:
    """What follows the longest beginning of `marker` that `tail` ends with."""
    return marker[max((count for count in range(1, len(marker)) if tail[-count:] == marker[:count]), default=0)]
