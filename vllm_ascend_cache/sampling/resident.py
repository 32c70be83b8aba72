"""Options that are as wide as the vocabulary and never change, so that they are sent to the device only once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch

from vllm_ascend_cache.sampling.transfer import upload

Option = TypeVar("Option")


class ResidentRows(Generic[Option]):
    """A row for each value of an option, kept for as long as each step uses it."""

    def __init__(self, fill: Callable[[np.ndarray, Option], None], dtype: type[np.generic]) -> None:
        """`fill` writes an option into a row of zeros."""
        self._fill, self._dtype = fill, dtype
        # By the identity of the option, which the entry holds so that no other can take its `id()`.
        self._rows: dict[int, tuple[Option | None, torch.Tensor]] = {}

    def stacked(self, options: Sequence[Option | None], vocab: int, device: torch.device) -> torch.Tensor | None:
        """[rows, vocab] with zeros for None, or None if all are. Call in every step."""
        distinct = {id(option): option for option in options if option is not None}
        self._rows = {
            key: self._rows.get(key) or (one, self._send(one, vocab, device)) for key, one in distinct.items()
        }
        if not distinct:
            return None
        rows = {key: row for key, (_, row) in self._rows.items()}
        if None in options:
            rows[id(None)] = torch.zeros_like(next(iter(rows.values())))
        return torch.stack([rows[id(option)] for option in options])

    def _send(self, option: Option, vocab: int, device: torch.device) -> torch.Tensor:
        row = np.zeros(vocab, self._dtype)
        self._fill(row, option)
        return upload(row, self._dtype, device)


def forbid_all_but(row: np.ndarray, allowed: Sequence[int]) -> None:
    row[:] = ~np.isin(np.arange(len(row)), allowed)


def write_biases(row: np.ndarray, biases: Mapping[int, float]) -> None:
    row[list(biases)] = list(biases.values())
