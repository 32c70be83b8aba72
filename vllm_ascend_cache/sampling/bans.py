"""Tokens that a row may not give at its position: the ends of bad words, and stop tokens before `min_tokens`."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling.rows import SATURATED, Row
from vllm_ascend_cache.sampling.transfer import upload


def has_bans(rows: Sequence[Row]) -> bool:
    return any(row.options.bad_words_token_ids or _stops_too_early(row) for row in rows)


def apply_bans(logits: torch.Tensor, rows: Sequence[Row]) -> None:
    """In place. Must follow every other mask."""
    _ban(logits, [_bad_word_endings(row) for row in rows], unless_last=False)
    # A grammar or a list of allowed ids may leave nothing but to stop. It then outranks `min_tokens`.
    _ban(logits, [_stops_too_early(row) for row in rows], unless_last=True)


def _stops_too_early(row: Row) -> list[int]:
    return list(row.options.all_stop_token_ids) if 0 <= row.position < row.options.min_tokens else []


def _bad_word_endings(row: Row) -> list[int]:
    words = row.options.bad_words_token_ids or ()
    return [last for *start, last in filter(None, words) if not start or list(row.output[-len(start) :]) == start]


def _ban(logits: torch.Tensor, banned: list[list[int]], unless_last: bool) -> None:
    # An index out of range crashes the device, and a tokenizer may know ids that the model lacks.
    banned = [[token for token in tokens if 0 <= token < logits.shape[1]] for tokens in banned]
    width = max(map(len, banned))
    if not width:
        return
    # Short lists repeat their first id. A row with none writes token 0's own logit back.
    padded = [tokens + (tokens[:1] or [0]) * (width - len(tokens)) for tokens in banned]
    ids = upload(padded, np.int64, logits.device)
    before = logits.gather(1, ids)
    after = before.masked_fill(upload([[bool(tokens)] for tokens in banned], np.bool_, logits.device), -math.inf)
    logits.scatter_(1, ids, after)
    if unless_last:
        logits.scatter_(1, ids, torch.where(logits.amax(1, keepdim=True) <= -SATURATED, before, after))
