"""Verification of draft tokens.

Every position is drawn as if there were no drafts, and a draft is accepted when it equals the draw. So the output
has exactly the model's distribution, and a seed gives the same tokens with speculation on or off. The 310P's drafters
are deterministic, and for those no exact rule accepts more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_ascend_cache.sampling.transfer import upload

# vLLM's mark for "no token".
PLACEHOLDER = -1


class Verdict(NamedTuple):
    """Both are [requests, width]."""

    # The accepted drafts and the draw that follows them, then placeholders.
    tokens: torch.Tensor
    # The row of logits that each came from. Where there is no token, some valid row.
    rows: torch.Tensor


def verify(drawn: torch.Tensor, drafts: torch.Tensor, draft_counts: Sequence[int], width: int) -> Verdict:
    """A request with n drafts has n + 1 consecutive rows in `drawn`, and n in `drafts`. Never waits for the device."""
    counts = np.array(draft_counts)[:, None]
    earlier_drafts = counts.cumsum(0) - counts
    column = np.arange(width)
    rows = earlier_drafts + np.arange(len(counts))[:, None] + np.minimum(column, counts)
    # The token in column j stands only if draft j - 1 equals the draw in column j - 1, and so on back to the start.
    follows_draft = (column >= 1) & (column <= counts)
    indices = [rows, (rows - 1) * follows_draft, (earlier_drafts + column - 1) * follows_draft]
    own_rows, previous_rows, previous_drafts = (upload(index.ravel(), np.int32, drawn.device) for index in indices)

    missed = upload(column > counts, np.bool_, drawn.device)
    if len(drafts):
        differs = drawn.index_select(0, previous_rows) != drafts.to(drawn.dtype).index_select(0, previous_drafts)
        missed = missed | (differs.view(-1, width) & upload(follows_draft, np.bool_, drawn.device))
    tokens = drawn.index_select(0, own_rows).view(-1, width).masked_fill(missed.float().cumsum(1) > 0, PLACEHOLDER)
    return Verdict(tokens, own_rows.view(-1, width))
