"""Keeps the API server's socket out of a forked engine and its workers.

The API server closes its port at a signal on 0.23, and after an engine's failure on every line. While another process
holds the socket, a new connection is not refused. It would wait, with no answer, for as long as the flush takes.
"""

import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm_ascend_cache.adapters import compat, patches, versions

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_to_close: list[socket.socket] = []


def remember_sockets() -> None:
    """`vllm serve` binds its socket before it builds a configuration."""
    if versions.release_line() and (module := sys.modules.get(compat.server_socket_module())):
        for name in ("create_server_socket", "create_server_unix_socket"):
            patches.wrap(module, name, _remembering)


@contextmanager
def closed_in_forks() -> Iterator[None]:
    _to_close.extend(_sockets)
    try:
        yield
    finally:
        _to_close.clear()


def _remembering(create: Callable[..., socket.socket]) -> Callable[..., socket.socket]:
    def create_socket(*args: Any, **kwargs: Any) -> socket.socket:
        _sockets.add(created := create(*args, **kwargs))
        return created

    return create_socket


def _close() -> None:
    while _to_close:
        _to_close.pop().close()


os.register_at_fork(after_in_child=_close)
