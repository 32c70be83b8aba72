"""The doctor's comparison of operators sees a device that computes wrongly."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_npu import simulation

from vllm_ascend_cache.sampling import selection
from vllm_ascend_cache.tools.doctor import device


class WrongCumsum(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return result * 1.01 if operator is torch.ops.aten.cumsum.default and not result.is_cpu else result


def test_a_wrong_operator_is_named():
    with WrongCumsum(), device._BesideTheCpu() as compared:
        device._sample(torch.device("npu:0"))
    assert [name for name, agrees in compared.agrees.items() if not agrees] == ["cumsum"]


def test_a_sort_that_lets_its_pads_in_is_seen(monkeypatch):
    monkeypatch.setattr(selection, "LOWEST", -math.inf)
    with device._BesideTheCpu() as compared:
        device._sample(torch.device("npu:0"))
    assert [name for name, agrees in compared.agrees.items() if not agrees] == ["sort"]


def test_saturating_arithmetic_is_no_fault():
    with simulation.saturating():
        assert "agree" in device._operators() and "on the CPU" in device._sampler()
