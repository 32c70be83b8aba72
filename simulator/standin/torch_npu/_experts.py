"""Mixtures of experts: choose experts, sort the rows by expert, multiply each group, and sum a token's rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._host import on_host, wide_dtype
from ._quantisation import quantise_rows, scaled_product

_MAX_GATED_TOKENS = 1024


@on_host
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> tuple[Tensor, ...]:
    """Returns each token's weights, its experts, and a row number for each choice."""
    assert finished is None
    if len(x) > _MAX_GATED_TOKENS:
        raise RuntimeError(f"the real kernel fails silently on more than {_MAX_GATED_TOKENS} tokens")
    ranked = x.to(wide_dtype()).softmax(-1).sort(descending=True, stable=True)
    rows = torch.arange(len(x))[:, None] + len(x) * torch.arange(k)
    return ranked.values[:, :k].to(x.dtype).contiguous(), ranked.indices[:, :k].int(), rows.int()


@on_host
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int,
    expert_num: int,
    drop_pad_mode: int,
    active_expert_range: Sequence[int],
    quant_mode: int,
    row_idx_type: int,
) -> tuple[Tensor, ...]:
    """Returns a row for each choice, sorted by expert; each choice's row; where each expert's rows end; no scales."""
    assert (active_num, drop_pad_mode, quant_mode, row_idx_type) == (expert_idx.numel(), 0, -1, 0)
    assert list(active_expert_range) == [0, expert_num], "the stand-in has no expert parallelism"
    experts, choices = expert_idx.flatten().sort(stable=True)
    ends = experts.bincount(minlength=expert_num).cumsum(0)
    return x[choices // expert_idx.shape[1]], choices.argsort().int(), ends.int(), torch.zeros(active_num)


@on_host
def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    by_token = permuted_tokens[sorted_indices].to(wide_dtype()).view(*probs.shape, -1)
    return (by_token * probs.unsqueeze(-1)).sum(1).to(permuted_tokens.dtype)


def _by_expert(x: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    assert ends[-1] == len(x)
    return x.tensor_split(ends[:-1].tolist())


def _multiply_groups(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    groups = zip(_by_expert(x.to(wide_dtype()), ends), weight.to(wide_dtype()), strict=True)
    return torch.cat([rows @ matrix for rows, matrix in groups]).to(x.dtype)


_launch_grouped_matmul = on_host(_multiply_groups, "npu_grouped_matmul")


def npu_grouped_matmul(
    x: list[Tensor], weight: list[Tensor], *, group_list: Tensor, split_item: int, group_type: int, group_list_type: int
) -> list[Tensor]:
    """One input, whose rows are grouped by cumulative counts. `weight` holds one [experts, inputs, outputs] tensor."""
    assert (len(x), len(weight), split_item, group_type, group_list_type) == (1, 1, 2, 0, 0)
    return [_launch_grouped_matmul(x[0], weight[0], group_list)]


@on_host
def npu_quant_grouped_matmul_dequant(
    x: Tensor, quantized_weight: Tensor, weight_scale: Tensor, group_list: Tensor, *, quant_mode: str
) -> Tensor:
    """`quantized_weight` is [experts, outputs, inputs]."""
    assert quant_mode == "pertoken"
    values, row_scales = quantise_rows(x)
    groups = zip(_by_expert(values, group_list), quantized_weight.mT, weight_scale, strict=True)
    return (torch.cat([scaled_product(*group) for group in groups]) * row_scales[:, None]).to(x.dtype)
