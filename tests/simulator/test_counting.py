"""The counters measure what costs time on a card."""

from collections.abc import Callable

import pytest
import torch
import torch_npu
from torch import Tensor
from torch_npu import simulation

NZ = 29


def test_launches_are_counted_by_name() -> None:
    x = torch.ones(2, 4, device="npu")
    with simulation.counting() as counts:
        (x + x).add_(1).argmax(-1)
    assert counts.operators == {"add": 2, "argmax": 1}
    assert (counts.launches, counts.synchronisations) == (3, 0)


@pytest.mark.parametrize(
    ("call", "num_bytes"),
    [
        (lambda x, _: x + x, 3 * 256),
        (lambda x, _: x.mul_(2), 2 * 256),
        (lambda x, _: x.half(), 256 + 128),
        (lambda x, _: x.amax(1), 256 + 16),
        (lambda x, first: x.index_select(0, first), 2 * 64),
        (lambda x, _: x.view(-1).cpu(), 0),
    ],
)
def test_device_memory_traffic_is_counted(call: Callable[[Tensor, Tensor], object], num_bytes: int) -> None:
    x, first = torch.ones(4, 16, device="npu"), torch.tensor([0], device="npu")
    with simulation.counting() as counts:
        call(x, first)
    assert counts.device_bytes == num_bytes


def test_views_allocations_and_host_work_are_not_launches() -> None:
    x = torch.ones(2, 4, device="npu")
    with simulation.counting() as counts:
        x.view(8).reshape(4, 2).T[0, 1:].expand(2, 3).unfold(1, 2, 1).view(torch.int32)
        torch.empty_like(x).resize_(16)
        torch.ones(2).sum()
    assert counts.operators == {}


def test_a_vendor_operator_is_one_launch_and_moves_no_bytes() -> None:
    x, gamma = torch.ones(4, 4, device="npu"), torch.ones(4, device="npu")
    with simulation.counting() as counts:
        torch_npu.npu_rms_norm(torch.nn.functional.linear(x, x), gamma)
    assert counts.operators == {"linear": 1, "npu_rms_norm": 1}
    assert counts.bytes_to_device == counts.bytes_to_host == counts.synchronisations == 0


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: x.equal(x),
        lambda x: torch.tensor([1], device="npu"),
        lambda x: torch.ones(1).to("npu", non_blocking=True),  # pageable
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.npu.current_stream().record_event().synchronize(),
    ],
)
def test_each_way_of_waiting_is_one_synchronisation(wait: Callable[[Tensor], object]) -> None:
    x = torch.ones(3, device="npu")
    with simulation.counting() as counts:
        wait(x)
    assert counts.synchronisations == 1


def test_pinned_copies_move_bytes_without_waiting() -> None:
    with simulation.counting() as counts:
        x = torch.ones(10).pin_memory().to("npu", non_blocking=True)
        x[:3].to("cpu", non_blocking=True)
    assert (counts.bytes_to_device, counts.bytes_to_host) == (40, 12)
    assert counts.synchronisations == counts.launches == 0


def test_counts_nest_and_stop_with_their_block() -> None:
    x = torch.ones(1, device="npu")
    with simulation.counting() as outer:
        with simulation.counting() as inner:
            x.neg()
        assert outer.launches == 1
        x.neg()
    x.neg()
    assert (inner.launches, outer.launches) == (1, 2)


@pytest.mark.parametrize(
    ("use", "conversions"),
    [
        (lambda kv: kv[1:2].zero_(), 1),
        (lambda kv: kv[1].cpu(), 1),
        (lambda kv: kv[1].copy_(torch.ones(1, 16, 16)), 1),
        (lambda kv: kv[1].copy_(kv[2]), 1),
        (lambda kv: kv.index_select(0, torch.tensor([1], device="npu")), 1),
        (lambda kv: kv.zero_(), 0),
        (lambda kv: kv[1].data_ptr(), 0),
    ],
)
def test_ordinary_operators_convert_a_whole_nz_tensor(use: Callable[[Tensor], object], conversions: int) -> None:
    nz = torch_npu.empty_with_format((4, 1, 16, 16), torch.float16, acl_format=NZ)
    plain = torch_npu.empty_with_format((4, 1, 16, 16), torch.float16)
    with simulation.counting() as counts:
        use(nz)
        use(plain)
    assert counts.nz_conversions == conversions
