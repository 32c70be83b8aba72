"""The repetition, frequency and presence penalties, from token counts that stay on the device."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

import numpy as np
import torch

from vllm_ascend_cache.sampling.rows import Row, has_penalty
from vllm_ascend_cache.sampling.transfer import ramp, upload, upload_floats

# Added to the count of a token that is in the prompt. float32 holds the sum exactly up to eight million.
_IN_PROMPT = 0.5


class TokenCounts:
    """For each row of the last step, how often each token precedes it.

    A row's counts are those of the position before it, plus the token that the model was fed for it. The host knows
    that position, also after rejected drafts, and never needs to see the token.
    """

    def __init__(self) -> None:
        self._counts: torch.Tensor | None = None
        # By request and then by position, the row of `_counts`.
        self._places: dict[Hashable, dict[int, int]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def forget(self, request: Hashable) -> None:
        self._places.pop(request, None)
        if not self._places:
            self._counts = None

    def advance(self, rows: Sequence[Row], inputs: Callable[[], torch.Tensor], vocab: int) -> torch.Tensor | None:
        """[rows, vocab], or None if no row has a penalty. `inputs()` is the token that each row was fed."""
        counted = [index for index, row in enumerate(rows) if has_penalty(row.options) and row.position >= 0]
        runs = [list(run) for _, run in groupby(counted, lambda index: rows[index].request)]
        if not runs:
            return None
        fed = inputs()
        counts = self._rearrange(rows, runs, vocab, fed.device)[: len(rows)]

        # Layer i has, for each row, the row of its request's i-th input. What position 0 was fed is prompt.
        layers = np.full((max(map(len, runs)), len(rows)), -1)
        for run in runs:
            for layer, index in enumerate(run):
                layers[layer, index : run[-1] + 1] = index if rows[index].position else -1
        tokens = fed.int().index_select(0, upload(layers.clip(min=0).ravel(), np.int32, fed.device))
        tokens.masked_fill_(upload(layers.ravel() < 0, np.bool_, fed.device), -1)
        for column in tokens.view(-1, len(rows), 1):
            counts.add_(column == ramp(vocab, 1, torch.int32, fed.device))
        return counts

    def _rearrange(self, rows: Sequence[Row], runs: list[list[int]], vocab: int, device: torch.device) -> torch.Tensor:
        """Give each request's rows its counts from before this step. Requests that sit it out follow the others."""
        num_old = 0 if self._counts is None else len(self._counts)
        # A row with no penalty may hold anything.
        sources = [index if index < num_old else 0 for index in range(len(rows))]
        places = {}
        new: list[np.ndarray] = []
        for run in runs:
            first = rows[run[0]]
            source = self._places.get(first.request, {}).get(first.position - 1)
            if source is None:
                source = num_old + len(new)
                new.append(_count_on_host(first, vocab))
            sources[run[0] : run[-1] + 1] = [source] * len(run)
            places[first.request] = {rows[index].position: index for index in run}
        for request in self._places.keys() - places.keys():
            places[request] = {position: len(sources) + at for at, position in enumerate(self._places[request])}
            sources += self._places[request].values()

        parts = ([] if self._counts is None else [self._counts]) + ([upload(new, np.float32, device)] if new else [])
        counts = torch.cat(parts) if len(parts) > 1 else parts[0]
        if sources != list(range(len(counts))):
            counts = counts.index_select(0, upload(sources, np.int32, device))
        self._counts, self._places = counts, places
        return counts


def _count_on_host(row: Row, vocab: int) -> np.ndarray:
    """Without the token that the row was fed."""

    def in_vocabulary(tokens: Sequence[int]) -> np.ndarray:
        ids = np.asarray(tokens, np.int64)
        return ids[(ids >= 0) & (ids < vocab)]

    counts = np.bincount(in_vocabulary(row.output[: max(0, row.position - 1)]), minlength=vocab).astype(np.float32)
    if row.options.repetition_penalty != 1:
        counts[in_vocabulary(row.prompt)] += _IN_PROMPT  # A repeated index is added to only once.
    return counts


def apply_penalties(logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[Row]) -> None:
    """In place, and rounded as vLLM rounds them."""
    options = [row.options for row in rows]
    repetition = np.array([[each.repetition_penalty] for each in options], np.float32)
    frequency = np.array([[each.frequency_penalty] for each in options])
    presence = np.array([[each.presence_penalty] for each in options])
    below_zero, above_zero, each_time, once = upload_floats(
        logits.device, repetition, 1 / repetition, frequency, presence
    )
    if (repetition != 1).any():
        logits.mul_(torch.where(logits > 0, above_zero, below_zero).masked_fill_(counts == 0, 1))
        counts = counts.floor() if frequency.any() or presence.any() else counts
    if frequency.any():
        logits.sub_(counts * each_time)
    if presence.any():
        logits.addcmul_(counts.clamp(max=1), once, value=-1)
