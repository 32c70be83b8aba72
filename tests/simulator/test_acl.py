"""Raw copies through acl.rt."""

import ctypes
from collections.abc import Iterator

import pytest
import torch
import torch_npu
from acl import rt
from torch import Tensor
from torch_npu import simulation

pytestmark = pytest.mark.usefixtures("strict")

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
BLOCK = 512


@pytest.fixture
def cache() -> Tensor:
    """Four blocks in NZ format. Every byte of block n is n + 1."""
    cache = torch_npu.empty_with_format((4, 1, 16, 16), torch.float16, acl_format=29)
    cache.view(torch.uint8).copy_(torch.arange(1, 5).view(4, 1, 1, 1))
    return cache


@pytest.fixture
def host() -> Iterator[int]:
    address, code = rt.malloc_host(BLOCK)
    assert code == rt.memset(address, BLOCK, 9, BLOCK) == 0
    yield address
    assert rt.free_host(address) == 0


def blocks(cache: Tensor) -> list[set[int]]:
    return [set(block) for block in cache.cpu().view(torch.uint8).flatten(1).tolist()]


def held(address: int) -> set[int]:
    return set(ctypes.string_at(address, BLOCK))


def stream() -> int:
    return torch.npu.current_stream().npu_stream


def test_a_block_makes_a_round_trip_with_no_launch_or_conversion(cache: Tensor, host: int) -> None:
    with simulation.counting() as counts:
        assert rt.memcpy(host, BLOCK, cache[1].data_ptr(), BLOCK, TO_HOST) == 0
        assert rt.memcpy(cache[3].data_ptr(), BLOCK, host, BLOCK, TO_DEVICE) == 0
    assert blocks(cache) == [{1}, {2}, {3}, {2}]
    assert (counts.bytes_to_host, counts.bytes_to_device, counts.synchronisations) == (BLOCK, BLOCK, 2)
    assert counts.launches == counts.nz_conversions == 0


def test_work_on_the_device_keeps_its_streams_order(cache: Tensor) -> None:
    assert rt.memset_async(cache[0].data_ptr(), 4 * BLOCK, 7, BLOCK, stream()) == 0
    assert rt.memcpy_async(cache[2].data_ptr(), BLOCK, cache[0].data_ptr(), BLOCK, ON_DEVICE, stream()) == 0
    assert blocks(cache) == [{7}, {2}, {7}, {4}]


def test_a_download_arrives_when_its_stream_is_synchronised(cache: Tensor, host: int) -> None:
    side, _ = rt.create_stream()
    assert rt.memcpy_async(host, BLOCK, cache[1].data_ptr(), BLOCK, TO_HOST, side) == 0
    assert held(host) == {9}
    assert rt.synchronize_stream(side) == 0
    assert held(host) == {2}
    assert rt.destroy_stream(side) == 0


def test_an_upload_reads_its_buffer_late(cache: Tensor, host: int) -> None:
    assert rt.memcpy_async(cache.data_ptr(), BLOCK, host, BLOCK, TO_DEVICE, stream()) == 0
    ctypes.memset(host, 8, BLOCK)
    assert blocks(cache)[0] == {8}


def test_a_copy_to_pageable_memory_is_done_on_return(cache: Tensor) -> None:
    pageable = torch.zeros(BLOCK, dtype=torch.uint8)
    assert rt.memcpy_async(pageable.data_ptr(), BLOCK, cache.data_ptr(), BLOCK, TO_HOST, stream()) == 0
    assert held(pageable.data_ptr()) == {1}


def test_a_read_that_overtakes_an_operator_gives_zeros(cache: Tensor, host: int) -> None:
    cache.view(torch.uint8)[1].fill_(5)
    rt.memcpy(host, BLOCK, cache[1].data_ptr(), BLOCK, TO_HOST)
    assert held(host) == {0}
    rt.memcpy(host, BLOCK, cache[2].data_ptr(), BLOCK, TO_HOST)
    assert held(host) == {3}
    torch.npu.synchronize()
    rt.memcpy(host, BLOCK, cache[1].data_ptr(), BLOCK, TO_HOST)
    assert held(host) == {5}


def test_a_write_that_overtakes_an_operator_is_lost(cache: Tensor) -> None:
    cache.view(torch.uint8)[1].fill_(5)
    assert rt.memset(cache.data_ptr(), 4 * BLOCK, 7, 2 * BLOCK) == 0
    assert blocks(cache) == [{7}, {5}, {3}, {4}]


def test_attention_holds_up_only_the_blocks_that_it_writes(cache: Tensor, host: int) -> None:
    key, slots = torch.ones(1, 1, 16, dtype=torch.float16, device="npu"), torch.tensor([16], device="npu")
    torch_npu._npu_reshape_and_cache(key, key, cache, cache, slots)
    for block, expected in ((1, {0}), (2, {3})):
        rt.memcpy(host, BLOCK, cache[block].data_ptr(), BLOCK, TO_HOST)
        assert held(host) == expected


@pytest.mark.parametrize(("fresh_handle", "expected"), [(True, {5}), (False, {0})])
def test_fetching_the_handle_empties_the_task_queue(
    cache: Tensor, host: int, fresh_handle: bool, expected: set[int]
) -> None:
    old_handle = stream()
    cache.view(torch.uint8).fill_(5)
    rt.memcpy_async(host, BLOCK, cache.data_ptr(), BLOCK, TO_HOST, stream() if fresh_handle else old_handle)
    torch.npu.synchronize()
    assert held(host) == expected


def test_bad_arguments_give_a_code_and_change_nothing(cache: Tensor, host: int) -> None:
    first, last = cache.data_ptr(), cache[3].data_ptr()
    codes = {
        "more than dest_max": rt.memcpy(first, BLOCK - 1, host, BLOCK, TO_DEVICE),
        "past the device allocation": rt.memcpy(last + 64, BLOCK, host, BLOCK, TO_DEVICE),
        "past the host allocation": rt.memcpy(host, 2 * BLOCK, first, 2 * BLOCK, TO_HOST),
        "wrong direction": rt.memcpy(first, BLOCK, host, BLOCK, TO_HOST),
        "unknown kind": rt.memcpy(first, BLOCK, host, BLOCK, 99),
        "null": rt.memcpy(0, BLOCK, first, BLOCK, TO_HOST),
        "unaligned": rt.memcpy_async(first + 2, BLOCK, host, BLOCK, TO_DEVICE, stream()),
        "unknown stream": rt.memcpy_async(first, BLOCK, host, BLOCK, TO_DEVICE, 12345),
        "fill past the allocation": rt.memset_async(last, 2 * BLOCK, 0, 2 * BLOCK, stream()),
        "not from malloc_host": rt.free_host(first),
    }
    assert [case for case, code in codes.items() if code == 0] == []
    assert (blocks(cache), held(host)) == ([{1}, {2}, {3}, {4}], {9})


def test_freed_device_memory_is_refused(host: int) -> None:
    address, _ = rt.malloc(BLOCK, 0)
    assert rt.free(address) == 0
    assert rt.memcpy(address, BLOCK, host, BLOCK, TO_DEVICE) != 0
