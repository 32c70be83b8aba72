"""A graph repeats its kernels on the addresses that they were captured with."""

from collections.abc import Callable

import pytest
import torch
import torch_npu
from acl import rt
from torch import Tensor
from torch_npu import simulation


def halves(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float16, device="npu")


def captured(function: Callable[[], object]) -> tuple[torch.npu.NPUGraph, object]:
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        result = function()
    assert not torch.npu.is_current_stream_capturing()
    return graph, result


def layer(x: Tensor) -> Tensor:
    """PyTorch's operators before and after one of the vendor's."""
    return torch_npu.npu_swiglu(x * 2)[1:] + 1


def test_a_replay_is_one_launch_that_reads_the_current_input() -> None:
    x = halves(0, 0, 0, 0)
    graph, result = captured(lambda: layer(x))
    for values in ((1, 2, 3, 4), (4, 3, 2, 1)):
        x.copy_(halves(*values))
        with simulation.counting() as counts:
            graph.replay()
        assert counts.operators == {"graph": 1}
        assert counts.synchronisations == 0
        assert result.tolist() == layer(halves(*values)).tolist()


def test_python_values_and_addresses_are_fixed_at_capture() -> None:
    x, factor = halves(1, 2), [3]
    graph, result = captured(lambda: x * factor[0])
    x.data, factor[0] = halves(5, 5), 7
    graph.replay()
    assert result.tolist() == [3, 6]


def test_writes_happen_at_each_replay_and_not_at_capture() -> None:
    count, slots = halves(0), torch.tensor([0], device="npu")
    key = torch.ones(1, 1, 16, dtype=torch.float16, device="npu")
    caches = torch.zeros(2, 1, 1, 16, 16, dtype=torch.float16, device="npu")
    graph, _ = captured(lambda: (count.add_(1), torch_npu._npu_reshape_and_cache(key, key, *caches, slots)))
    assert count.item() == caches.sum().item() == 0
    for slot in (3, 5):
        slots.fill_(slot)
        graph.replay()
    assert count.item() == 2
    assert caches[0, 0, 0, :, 0].nonzero().flatten().tolist() == [3, 5]


def test_a_pinned_buffer_is_read_again_at_each_replay() -> None:
    host = torch.zeros(2, pin_memory=True)
    graph, result = captured(lambda: host.to("npu", non_blocking=True) + 1)
    host.fill_(4)
    graph.replay()
    assert result.tolist() == [5, 5]


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: torch.npu.synchronize(),
        lambda x: x.copy_(torch.zeros(2), non_blocking=True),
        lambda x: rt.memset(x.data_ptr(), 4, 0, 4),
    ],
)
def test_the_host_cannot_wait_or_copy_during_capture(action: Callable[[Tensor], object]) -> None:
    x = halves(1, 2)
    with pytest.raises(RuntimeError, match="during graph capture"):
        captured(lambda: action(x))
    assert x.tolist() == [1, 2]


def test_reset_frees_a_graph() -> None:
    x = halves(1, 2, 3, 4)
    before = torch.npu.memory_allocated()
    graph = captured(lambda: layer(x))[0]
    assert torch.npu.memory_allocated() > before
    graph.reset()
    assert torch.npu.memory_allocated() == before
    with pytest.raises(RuntimeError, match="not been captured"):
        graph.replay()
