"""Matrix products, and the sum over ranks that finishes them under tensor parallelism."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._host import EXACT, WIDE, computed, on_host

_last_product = torch.empty(0, dtype=WIDE)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    global _last_product
    # For so few rows, widening the weight costs more than it saves.
    wide = x.dtype if not EXACT and x.shape[:-1].numel() < 4 else WIDE
    product = x.to(wide) @ weight.to(wide).T
    if bias is not None:
        product += bias
    if EXACT:
        _last_product = product
    return product.to(x.dtype)


def _unrounded(share: Tensor) -> Tensor:
    """A row-parallel layer sums its product straight away, though perhaps a copy of it."""
    if _last_product.numel() == share.numel():
        product = _last_product.reshape(share.shape)
        if torch.equal(product.to(share.dtype), share):
            return product.clone()
    return share.to(WIDE)


def _sum_before_rounding() -> None:
    """One chip rounds a product once. So must two, if they are to give the same bits."""
    all_reduce = dist.all_reduce

    @on_host
    def allreduce_(share: Tensor, group: dist.ProcessGroup | None) -> None:
        total = _unrounded(share)
        all_reduce(total, group=group)
        computed(share, total)

    @functools.wraps(all_reduce)
    def exact(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        if tensor.device.type == "npu" and tensor.dtype == torch.float16 and op == dist.ReduceOp.SUM and not async_op:
            return allreduce_(tensor, group)
        return all_reduce(tensor, op, group, async_op)

    dist.all_reduce = dist.distributed_c10d.all_reduce = exact


def install() -> None:
    torch.library.impl("aten::linear", "PrivateUse1", on_host(linear))
    if EXACT:
        _sum_before_rounding()
