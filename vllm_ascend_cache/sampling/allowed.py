"""`allowed_token_ids`. vLLM 0.23 keeps a mask by row, and gives it to the wrong request when rows move."""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling.rows import Row
from vllm_ascend_cache.sampling.transfer import upload


class AllowedTokens:
    """A list may hold most of the vocabulary, so its mask stays on the device for as long as each step uses it."""

    def __init__(self) -> None:
        # By the identity of the list, which the entry holds so that no other can take its `id()`.
        self._masks: dict[int, tuple[Sequence[int] | None, torch.Tensor]] = {}

    def forbidden(self, rows: Sequence[Row], vocab: int, device: torch.device) -> torch.Tensor | None:
        """[rows, vocab], or None if every token is allowed. Call in every step."""
        lists = [row.options.allowed_token_ids or None for row in rows]
        if not any(lists):
            self._masks.clear()
            return None
        distinct = {id(ids): ids for ids in lists}
        self._masks = {key: self._masks.get(key) or (ids, _mask(ids, vocab, device)) for key, ids in distinct.items()}
        return torch.stack([self._masks[id(ids)][1] for ids in lists])


def _mask(ids: Sequence[int] | None, vocab: int, device: torch.device) -> torch.Tensor:
    mask = np.zeros(vocab, np.bool_) if ids is None else ~np.isin(np.arange(vocab), ids)
    return upload(mask, np.bool_, device)
