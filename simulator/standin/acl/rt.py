"""`acl.rt`: raw memory and streams. As in pyACL, addresses are integers and a failure is a return code.

Where a card would corrupt memory or crash, because a range leaves its allocation or lies on the wrong side, these
calls return ACL_ERROR_RT_PARAM_INVALID. The bounds of pageable host memory cannot be checked.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch_npu._contexts import context

_SUCCESS = 0
_INVALID_PARAM = 100000  # ACL_ERROR_INVALID_PARAM
_RT_PARAM_INVALID = 107000  # ACL_ERROR_RT_PARAM_INVALID
_RT_CONTEXT_NULL = 107002  # ACL_ERROR_RT_CONTEXT_NULL
_RT_FEATURE_NOT_SUPPORT = 207000  # ACL_ERROR_RT_FEATURE_NOT_SUPPORT

# For each kind of copy, whether its destination and its source are on the device.
_SIDES = {0: (False, False), 1: (True, False), 2: (False, True), 3: (True, True)}
_INFER_KIND = 4
_ASYNC_ALIGNMENT = 64
_UPLOAD = _SIDES[1]

_device = torch.ops.npu_standin
_host_buffers: dict[int, torch.Tensor] = {}
_device_buffers: dict[int, torch.Tensor] = {}


def _needs_context(call: Callable[..., Any]) -> Callable[..., Any]:
    """The call fails in a thread that has not called `set_device`."""
    failure = _RT_CONTEXT_NULL if call.__annotations__["return"] is int else (0, _RT_CONTEXT_NULL)
    return functools.wraps(call)(lambda *args: call(*args) if context.is_set else failure)


def _allocate(buffers: dict[int, torch.Tensor], size: int, **where: str | bool) -> tuple[int, int]:
    if size <= 0:
        return 0, _INVALID_PARAM
    buffer = torch.empty(size, dtype=torch.uint8, **where)
    buffers[buffer.data_ptr()] = buffer
    return buffer.data_ptr(), _SUCCESS


@_needs_context
def malloc_host(size: int, /) -> tuple[int, int]:
    return _allocate(_host_buffers, size, device="cpu", pin_memory=True)


@_needs_context
def free_host(host_ptr: int, /) -> int:
    return _RT_PARAM_INVALID if _host_buffers.pop(host_ptr, None) is None else _SUCCESS


@_needs_context
def malloc(size: int, policy: int, /) -> tuple[int, int]:
    return _allocate(_device_buffers, size, device="npu")


@_needs_context
def free(dev_ptr: int, /) -> int:
    return _RT_PARAM_INVALID if _device_buffers.pop(dev_ptr, None) is None else _SUCCESS


def _corrupt(dst: int, count: int, stream: int | None) -> None:
    """While the file that NPU_STANDIN_CORRUPT_UPLOADS names holds `START SIZE`, those bytes arrive as zeros."""
    switch = os.getenv("NPU_STANDIN_CORRUPT_UPLOADS")
    if switch and os.path.exists(switch):
        start, size = map(int, Path(switch).read_text().split())
        start %= count
        _device.raw_memset(dst + start, 0, min(size, count - start), stream)


def _copy(dst: int, dest_max: int, src: int, count: int, kind: int, stream: int | None) -> int:
    if not dst or not src or not 0 <= count <= dest_max or (kind not in _SIDES and kind != _INFER_KIND):
        return _INVALID_PARAM
    sides, rooms = zip(_device.locate(dst), _device.locate(src), strict=True)
    if sides != _SIDES.get(kind, sides) or any(0 < room < count for room in rooms):
        return _RT_PARAM_INVALID
    if stream is not None:
        if not any(sides):
            return _RT_FEATURE_NOT_SUPPORT
        if dst % _ASYNC_ALIGNMENT or src % _ASYNC_ALIGNMENT or not _device.is_stream(stream):
            return _RT_PARAM_INVALID
    if count:
        _device.raw_memcpy(dst, src, count, stream)
        if sides == _UPLOAD:
            _corrupt(dst, count, stream)
        if stream is not None and not all(rooms):
            _device.synchronize_stream(stream)  # With pageable memory, the call returns when the copy is done.
    return _SUCCESS


@_needs_context
def _blocking_copy(dst: int, dest_max: int, src: int, count: int, kind: int, /) -> int:
    return _copy(dst, dest_max, src, count, kind, None)


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int, /) -> int:
    _device.count_bytes_with_gil(count)
    return _blocking_copy(dst, dest_max, src, count, kind)


@_needs_context
def memcpy_async(dst: int, dest_max: int, src: int, count: int, kind: int, stream: int, /) -> int:
    return _copy(dst, dest_max, src, count, kind, stream)


def _fill(address: int, max_count: int, value: int, count: int, stream: int | None) -> int:
    if not address or not 0 <= count <= max_count:
        return _INVALID_PARAM
    _, room = _device.locate(address)
    if count > room or (stream is not None and not _device.is_stream(stream)):
        return _RT_PARAM_INVALID
    if count:
        _device.raw_memset(address, value, count, stream)
    return _SUCCESS


@_needs_context
def memset(dev_ptr: int, max_count: int, value: int, count: int, /) -> int:
    return _fill(dev_ptr, max_count, value, count, None)


@_needs_context
def memset_async(dev_ptr: int, max_count: int, value: int, count: int, stream: int, /) -> int:
    return _fill(dev_ptr, max_count, value, count, stream)


@_needs_context
def create_stream() -> tuple[int, int]:
    return torch.npu.Stream().stream_id, _SUCCESS


@_needs_context
def destroy_stream(stream: int, /) -> int:
    return synchronize_stream(stream)


@_needs_context
def synchronize_stream(stream: int, /) -> int:
    if not _device.is_stream(stream):
        return _RT_PARAM_INVALID
    _device.synchronize_stream(stream)
    return _SUCCESS


@_needs_context
def synchronize_device() -> int:
    torch.npu.synchronize()
    return _SUCCESS


def set_device(device_id: int, /) -> int:
    if not 0 <= device_id < torch.npu.device_count():
        return 107001  # ACL_ERROR_RT_INVALID_DEVICEID
    torch.npu.set_device(device_id)
    return _SUCCESS


@_needs_context
def get_device() -> tuple[int, int]:
    return torch.npu.current_device(), _SUCCESS
