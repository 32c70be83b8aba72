"""The draw: an exponential race between groups of tokens, then another within the winning group.

It is exact, and needs about twice the square root of the vocabulary in noise. One uniform and an inverse CDF would
need less, but would change many more draws when the logits wobble with the shape of the batch.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_ascend_cache.sampling.selection import pick


class VocabPartition(NamedTuple):
    """The vocabulary as `groups` runs of `width` consecutive tokens. Part of the random stream: never change it."""

    vocab: int
    groups: int
    width: int

    @classmethod
    def of(cls, vocab: int) -> "VocabPartition":
        """`width` is the smallest power of two, 16 or more, whose square covers the vocabulary."""
        width = max(16, 1 << math.isqrt(vocab - 1).bit_length())
        return cls(vocab, -(-vocab // width), width)

    def pad(self, scores: torch.Tensor, value: float = -math.inf) -> torch.Tensor:
        """Fill up the last group. Returns `scores` itself if that is full."""
        missing = self.groups * self.width - self.vocab
        return F.pad(scores, (0, missing), value=value) if missing else scores

    def token(self, group: torch.Tensor, member: torch.Tensor) -> torch.Tensor:
        return torch.add(member, group, alpha=self.width).flatten()


class Drawn(NamedTuple):
    tokens: torch.Tensor  # int64, within the vocabulary
    peaks: torch.Tensor  # [rows, 1]: each row's best logit
    # What the tokens were drawn from, with -inf for those that were cut off. Only if it was asked for.
    scores: torch.Tensor | None


def race(weights: torch.Tensor, between: torch.Tensor, within: torch.Tensor, partition: VocabPartition) -> torch.Tensor:
    """One token for each row, with probability proportional to its weight.

    `weights` is padded. `between` [rows, groups] and `within` [rows, width] are exponential noise, finite and above
    zero, so a token of weight zero never beats another. A row of NaN may give an id in the padding.
    """
    group = winner(weights.view(-1, partition.groups, partition.width).sum(2), between)
    return partition.token(group, winner(pick(weights, group, partition.width), within))


def winner(weights: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """[rows, 1]. Overwrites `weights`."""
    return weights.div_(noise).argmax(1, keepdim=True)
