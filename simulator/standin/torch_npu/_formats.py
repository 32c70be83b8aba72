"""Storage formats. A format is only a label on the allocation: the bytes stay in row-major order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._host import on_host

ND = 2

_device = torch.ops.npu_standin
_convert = on_host(lambda tensor: tensor.contiguous(), "npu_format_cast", computes=False)


def get_npu_format(tensor: Tensor) -> int:
    return _device.format_of(tensor)


def npu_format_cast(tensor: Tensor, acl_format: int) -> Tensor:
    if get_npu_format(tensor) != acl_format:
        tensor = _convert(tensor)
        _device.set_format(tensor, int(acl_format))
        _device.count_nz_conversion()
    return tensor


def empty_with_format(
    size: Sequence[int], dtype: torch.dtype | None = None, device: torch.device | str = "npu", acl_format: int = ND
) -> Tensor:
    tensor = torch.empty(size, dtype=dtype, device=device)
    _device.set_format(tensor, int(acl_format))
    if tensor.is_floating_point():
        _device.host_alias(tensor).fill_(torch.nan)  # So that reading a KV slot that nobody wrote gets noticed.
    return tensor
