"""vllm-ascend's LoRA kernels, which the 0.35 line uses on a 310P. An adapter's index below zero means none."""

from torch import Tensor

from ._host import computed, custom_operator, wide_dtype


def _product(x: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """Each row times its own adapter's matrix, or zeros."""
    matrices = weights.flatten(1, -2).to(wide_dtype())
    result = x.new_zeros(len(x), matrices.shape[1], dtype=wide_dtype())
    for index in set(indices.tolist()) - {-1}:
        rows = (indices == index).nonzero().flatten()
        result[rows] = x[rows].to(wide_dtype()) @ matrices[index].T
    return result


def _expand(x: Tensor, weights: Tensor, indices: Tensor, y: Tensor, offset: int, size: int) -> None:
    part = y[:, offset : offset + size]
    computed(part, part + _product(x, weights, indices[: len(x)])[:, :size])


@custom_operator("bgmv_shrink")
def bgmv_shrink(x: Tensor, weights: Tensor, indices: Tensor, y: Tensor, scale: float) -> None:
    computed(y, scale * _product(x, weights, indices[: len(x)]))


@custom_operator("sgmv_shrink")
def sgmv_shrink(x: Tensor, weights: Tensor, indices: Tensor, lengths: Tensor, y: Tensor, scale: float) -> None:
    computed(y, scale * _product(x, weights, indices.repeat_interleave(lengths)[: len(x)]))


@custom_operator("bgmv_expand")
def bgmv_expand(x: Tensor, weights: Tensor, indices: Tensor, y: Tensor, offset: int, size: int) -> None:
    _expand(x, weights, indices, y, offset, size)


@custom_operator("sgmv_expand")
def sgmv_expand(
    x: Tensor, weights: Tensor, indices: Tensor, lengths: Tensor, y: Tensor, offset: int, size: int
) -> None:
    _expand(x, weights, indices.repeat_interleave(lengths), y, offset, size)
