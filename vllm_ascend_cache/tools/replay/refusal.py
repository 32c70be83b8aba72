"""How `replay` stops with a message, also when memory runs out."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from vllm_ascend_cache.common import host_memory

_CPU_SECONDS_PER_CHECK = 0.1
_LEAST_ROOM = 32 << 20


class Refusal(Exception):
    """The command cannot go on, for a reason that the user can fix."""


@contextmanager
def watching_memory() -> Iterator[None]:
    """Raise MemoryError in the main thread shortly before RAM runs out. Linux would kill the process without a word."""
    process = psutil.Process()

    def check(*_: object) -> None:
        # A large table that grows takes that much in one step.
        if host_memory.available()[0] < max(_LEAST_ROOM, process.memory_info().rss // 4):
            raise MemoryError

    previous = signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_PER_CHECK, _CPU_SECONDS_PER_CHECK)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
