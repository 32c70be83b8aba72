"""Takes a batch apart by rows, and puts the results together again."""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling.transfer import upload


def take(indices: list[int], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    """Those rows of each tensor. `indices` is ascending."""
    if len(indices) == len(tensors[0]):
        return tensors
    chosen = upload(indices, np.int32, tensors[0].device)
    return [tensor.index_select(0, chosen) for tensor in tensors]


def in_row_order(parts: Sequence[tuple[list[int], torch.Tensor]]) -> torch.Tensor:
    """Each row is in one part. Gathers, because `index_copy_` is unreliable on the 310P."""
    if len(parts) == 1:
        return parts[0][1]
    sources = np.argsort([index for indices, _ in parts for index in indices])
    joined = torch.cat([values for _, values in parts])
    return joined.index_select(0, upload(sources, np.int32, joined.device))
