"""The tiers' only source of time and of threads, so that a simulation can drive both from one seed."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

_Item = TypeVar("_Item")


class Runtime:
    def now(self) -> float:
        return time.monotonic()

    def unix_time(self) -> float:
        return time.time()

    def new_queue(self) -> SimpleQueue[_Item]:
        return SimpleQueue()

    def start_thread(self, name: str, target: Callable[[], None]) -> None:
        """A daemon, unlike a `ThreadPoolExecutor`'s, so that a disk that hangs cannot keep the process from ending."""
        threading.Thread(target=target, name=name, daemon=True).start()
