"""Masks over the vocabulary, sent to the device as one bit for each token. A set bit allows its token."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from vllm_ascend_cache.sampling.transfer import constant, upload

_ALL_ALLOWED = -1
_BITS = (*(1 << bit for bit in range(31)), -(1 << 31))


def pack(tokens: Collection[int], vocab: int) -> np.ndarray:
    """Allows those tokens. A tokenizer may know ids that the model lacks, and they are left out."""
    is_allowed = np.zeros(vocab + -vocab % 32, np.bool_)
    is_allowed[[token for token in tokens if 0 <= token < vocab]] = True
    return np.packbits(is_allowed, bitorder="little").view("<i4")


def forbidden(masks: Sequence[np.ndarray | None], vocab: int, device: torch.device) -> torch.Tensor | None:
    """[rows, vocab], or None if no row has a mask. A mask that several rows share is sent once."""
    distinct = {id(mask): mask for mask in masks if mask is not None}
    if not distinct:
        return None
    packed = np.full((len(distinct), -(-vocab // 32)), _ALL_ALLOWED, np.int32)
    for target, mask in zip(packed, distinct.values(), strict=True):
        target[: len(mask)] = mask[: len(target)]
    words = upload(packed, np.int32, device)
    if len(distinct) < len(masks):
        places = {key: place for place, key in enumerate(distinct)}
        sources = upload([places.get(id(mask), len(places)) for mask in masks], np.int32, device)
        words = F.pad(words, (0, 0, 0, 1), value=_ALL_ALLOWED).index_select(0, sources)
    return (words.unsqueeze(2) & constant(_BITS, np.int32, device)).eq(0).flatten(1)[:, :vocab]
