"""What a row may give at its position, besides what its grammar says."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling import bitmasks
from vllm_ascend_cache.sampling.resident import ResidentRows, forbid_all_but
from vllm_ascend_cache.sampling.rows import Row
from vllm_ascend_cache.sampling.thinking import ThinkingBudgets


class Constraints:
    def __init__(self, thinking: ThinkingBudgets) -> None:
        self._thinking = thinking
        # vLLM 0.23 keeps this mask by row, and gives it to the wrong request when rows move.
        self._allowed = ResidentRows(forbid_all_but, np.bool_)
        # For each row of the last step, whether its token was the forced end of reasoning.
        self.is_forced: list[bool] = []

    def forbidden(self, rows: Sequence[Row], vocab: int, device: torch.device) -> list[torch.Tensor]:
        """A [rows, vocab] mask for each kind that some row has, the strongest first. Call in every step."""
        forced = [None if token is None else bitmasks.pack([token], vocab) for token in self._thinking.forced(rows)]
        self.is_forced = [mask is not None for mask in forced]
        masks = [
            bitmasks.forbidden(forced, vocab, device),
            self._allowed.stacked([row.options.allowed_token_ids or None for row in rows], vocab, device),
            _banning([frozenset(_bad_word_endings(row)) for row in rows], vocab, device),
            _banning([frozenset(_early_stops(row)) for row in rows], vocab, device),
        ]
        return [mask for mask in masks if mask is not None]


def apply(logits: torch.Tensor, masks: Sequence[torch.Tensor], masked_below: float) -> torch.Tensor:
    """A mask gives way in a row where it would leave no token."""
    for mask in masks:
        narrowed = logits.masked_fill(mask, -math.inf)
        # On a card, `>` would compare in float64, on the AICPU.
        logits = torch.where(narrowed.amax(1, keepdim=True) <= masked_below, logits, narrowed)
    return logits


def _early_stops(row: Row) -> Iterator[int]:
    if 0 <= row.position < row.options.min_tokens:
        yield from row.options.all_stop_token_ids


def _bad_word_endings(row: Row) -> Iterator[int]:
    for *start, last in filter(None, row.options.bad_words_token_ids or ()):
        if not start or list(row.output[-len(start) :]) == start:
            yield last


def _banning(banned: list[frozenset[int]], vocab: int, device: torch.device) -> torch.Tensor | None:
    masks = {tokens: ~bitmasks.pack(tokens, vocab) for tokens in set(banned) if tokens}
    return bitmasks.forbidden([masks.get(tokens) for tokens in banned], vocab, device)
