"""In the saturating mode, arithmetic gives neither infinities nor NaN."""

import math

import torch
import torch_npu
from torch import Tensor
from torch_npu import simulation

MAX = torch.finfo(torch.float16).max


def halves(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float16, device="npu")


def test_overflow_gives_the_largest_value_until_the_mode_ends() -> None:
    x = halves(6e4, -6e4)
    with simulation.saturating():
        assert (x * 2).tolist() == [MAX, -MAX]
        assert x.clone().mul_(2).tolist() == [MAX, -MAX]
        assert (x.float() * 2).half().tolist() == [MAX, -MAX]
    assert (x * 2).tolist() == [math.inf, -math.inf]


def test_nan_becomes_zero() -> None:
    with simulation.saturating():
        assert (halves(0) / halves(0)).item() == 0
        assert halves(-math.inf, -math.inf).softmax(0).tolist() == [0, 0]


def test_moving_an_infinity_keeps_it() -> None:
    with simulation.saturating():
        masked = halves(1, 2).masked_fill(halves(1, 0) > 0, -math.inf)
        assert masked.clone().sort().values.tolist() == [-math.inf, 2]
        assert (masked + 0).tolist() == [-MAX, 2]


def test_vendor_operators_saturate() -> None:
    with simulation.saturating():
        assert torch_npu.npu_swiglu(halves(6e4, 6e4)).item() == MAX
        assert torch.nn.functional.linear(halves(6e4), halves(2)[None]).item() == MAX


def test_host_arithmetic_is_left_alone() -> None:
    with simulation.saturating():
        assert (torch.ones(1) / 0).item() == math.inf
