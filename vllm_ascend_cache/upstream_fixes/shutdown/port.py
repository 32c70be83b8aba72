"""While an engine flushes, a new connection to its server is neither refused nor answered.

A forked engine, or the parent of several API servers, still holds the socket that the API server has closed.

Lines: all.
"""

import functools
import os
import socket
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream_fixes.shutdown.timeouts import has_flush

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_to_close_in_a_fork: list[socket.socket] = []


def remember_sockets() -> None:
    """`vllm serve` binds its socket before it builds a configuration."""
    # A server has imported it by now. Importing it here would load the HTTP server into every engine and worker.
    if module := sys.modules.get(compat.server_socket_module()):
        for name in ("create_server_socket", "create_server_unix_socket"):
            patches.wrap(module, name, _remembering)


def install(config: "VllmConfig") -> None:
    if has_flush(config):
        _close_unused_sockets()


@functools.cache
def _close_unused_sockets() -> None:
    from vllm.v1.engine.coordinator import DPCoordinator
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.utils import APIServerProcessManager, RustFrontendProcessManager

    os.register_at_fork(after_in_child=_close_in_a_fork)
    for starter in (CoreEngineProcManager, DPCoordinator):
        patches.wrap(starter, "__init__", _forking_without_sockets)
    for manager in (APIServerProcessManager, RustFrontendProcessManager):
        patches.wrap(manager, "shutdown", _closing_the_parents_sockets)


def _remembering(create: Callable[..., socket.socket]) -> Callable[..., socket.socket]:
    def create_socket(*args: object, **kwargs: object) -> socket.socket:
        _sockets.add(created := create(*args, **kwargs))
        return created

    return create_socket


def _forking_without_sockets(init: Callable[..., None]) -> Callable[..., None]:
    def __init__(*args: object, **kwargs: object) -> None:
        _to_close_in_a_fork.extend(_sockets)
        try:
            init(*args, **kwargs)
        finally:
            _to_close_in_a_fork.clear()

    return __init__


def _close_in_a_fork() -> None:
    while _to_close_in_a_fork:
        _to_close_in_a_fork.pop().close()


def _closing_the_parents_sockets(stop: Callable[..., None]) -> Callable[..., None]:
    """The parent of several API servers binds the socket for them, and stays until the engines have gone."""

    def shutdown(*args: object, **kwargs: object) -> None:
        for one in _sockets:
            one.close()
        stop(*args, **kwargs)

    return shutdown
