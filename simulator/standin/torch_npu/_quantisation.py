"""W8A8: int8 activations times int8 weights. The integer sums are exact, so a row never depends on its batch."""

import torch
from torch import Tensor

from ._host import on_host


def _to_int8(x: Tensor) -> Tensor:
    return x.nan_to_num().round().clamp(-128, 127).to(torch.int8)


def quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 values, and for each row the scale that restores them."""
    scales = x.float().abs().amax(-1) / 127
    return _to_int8(x / scales[..., None]), scales


def scaled_product(x: Tensor, weight: Tensor, scale: Tensor, integer_bias: Tensor | None = None) -> Tensor:
    """`weight` is [inputs, outputs]. An integer scale holds the bits of a float32 in its lower 32."""
    if x.dtype != torch.int8 or weight.dtype != torch.int8:
        raise RuntimeError(f"A quantised product takes int8 operands, not {x.dtype} and {weight.dtype}.")
    sums = x.double() @ weight.double()
    if integer_bias is not None:
        sums += integer_bias
    return sums * (scale if scale.is_floating_point() else scale.view(torch.int64).int().view(torch.float32))


@on_host
def npu_quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: torch.dtype, axis: int = 1, div_mode: bool = True
) -> Tensor:
    assert dtype in (torch.qint8, torch.int8) and axis in (-1, x.dim() - 1)
    scaled = x.float() / scales if div_mode else x.float() * scales
    return _to_int8(scaled if zero_points is None else scaled + zero_points)


@on_host
def npu_dynamic_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantise_rows(x)


@on_host
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype,
) -> Tensor:
    """An int32 bias is added before scaling, and a floating-point one after."""
    is_float_bias = bias is not None and bias.is_floating_point()
    product = scaled_product(x1, x2, scale, None if is_float_bias else bias)
    if pertoken_scale is not None:
        product *= pertoken_scale[..., None]
    return (product + bias if is_float_bias else product).to(output_dtype)


@on_host
def npu_matmul_compress_dequant(x1: Tensor, x2: Tensor, compress_index: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
    """The stand-in does not decompress: `x2` must be the whole [outputs, inputs] matrix, flattened."""
    return scaled_product(x1, x2.view(scale.numel(), x1.shape[1]).T, scale, bias).half()
