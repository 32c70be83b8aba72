"""Chips, their memory, and each thread's ACL context."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from acl import rt

MIB = 2**20
CONTEXT_NULL = 107002


def test_there_are_eight_chips() -> None:
    assert torch.npu.device_count() == 8
    assert torch.rand(2, device="npu:7").device == torch.device("npu:7")
    assert rt.set_device(8) != 0


@pytest.mark.parametrize("set_device", [rt.set_device, torch.npu.set_device])
def test_a_thread_has_no_context_until_it_sets_a_device(set_device: Callable[[int], object]) -> None:
    data = torch.ones(4, dtype=torch.uint8, device="npu")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(rt.memset, data.data_ptr(), 4, 7, 4).result() == CONTEXT_NULL
        assert thread.submit(rt.malloc_host, 4).result() == (0, CONTEXT_NULL)
        assert data.tolist() == [1] * 4
        thread.submit(set_device, 0).result()
        assert thread.submit(rt.memset, data.data_ptr(), 4, 7, 4).result() == 0
    assert data.tolist() == [7] * 4


def test_free_and_peak_memory_follow_allocations() -> None:
    torch.npu.reset_peak_memory_stats()
    free, in_use = torch.npu.mem_get_info()[0], torch.npu.memory_allocated()
    data = torch.empty(MIB, dtype=torch.uint8, device="npu")
    data.clone()
    assert torch.npu.mem_get_info()[0] == free - MIB
    assert torch.npu.max_memory_allocated() == torch.npu.max_memory_reserved() == in_use + 2 * MIB


def test_a_chip_with_a_set_size_runs_out_of_memory(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("NPU_STANDIN_MEMORY_MIB", str(torch.npu.memory_allocated() // MIB + 4))
    data = torch.empty(torch.npu.mem_get_info()[0], dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        data[:1] + 1
    del data
    assert torch.ones(1, device="npu").item() == 1
