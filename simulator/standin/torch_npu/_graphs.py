"""ACL graphs. A replay runs the captured kernels on the captured addresses, without the Python between them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_device = torch.ops.npu_standin


class _Capturing(threading.local):
    graph: "NPUGraph | None" = None


capturing = _Capturing()


def is_current_stream_capturing() -> bool:
    return capturing.graph is not None


def _as_list(results: Tensor | tuple[Tensor, ...] | None) -> list[Tensor]:
    if results is None:
        return []
    return [results] if isinstance(results, Tensor) else list(results)


def _as_captured(argument: Any) -> Any:
    """A vendor operator copies its host operands at launch, even from pinned memory."""
    if not isinstance(argument, Tensor):
        return argument
    return argument.clone() if argument.is_cpu else _device.as_captured(argument)


class _VendorKernel:
    def __init__(self, launch: Callable[..., Any], arguments: dict[str, Any], results: list[Tensor]) -> None:
        self._launch = launch
        self._arguments = {name: _as_captured(argument) for name, argument in arguments.items()}
        self._results = [_as_captured(result) for result in results]

    def replay(self) -> None:
        results = _as_list(self._launch(**self._arguments))
        if results:
            _device.deliver(self._results, results)


class NPUGraph:
    def __init__(self) -> None:
        self._parts: list[_VendorKernel | torch.ScriptObject] = []

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        if self._parts:
            raise RuntimeError("This NPUGraph already holds a captured graph.")
        _device.begin_capture()
        capturing.graph = self

    def capture_end(self) -> None:
        if capturing.graph is not self:
            raise RuntimeError("This thread is not capturing this NPUGraph.")
        capturing.graph = None
        self._parts.append(_device.take_kernels())
        _device.end_capture()

    @torch.inference_mode()
    def replay(self) -> None:
        if not self._parts:
            raise RuntimeError("Cannot replay an NPUGraph that has not been captured.")
        _device.begin_replay()
        try:
            for part in self._parts:
                part.replay()
        finally:
            _device.end_replay()

    def reset(self) -> None:
        self._parts.clear()

    def _record(self, launch: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Captures an operator written in Python. It may write to any of its device operands."""
        for argument in arguments.values():
            if isinstance(argument, Tensor) and not argument.is_cpu:
                _device.back_up(argument)
        results = launch(**arguments)
        self._parts += [_device.take_kernels(), _VendorKernel(launch, arguments, _as_list(results))]
        return results
