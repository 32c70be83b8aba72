"""Makes an allocation raise MemoryError before RAM runs out. Linux would kill the process without a word."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from vllm_ascend_cache.common import host_memory

_SHARE_OF_FREE_RAM = 0.9


class MemoryLimit:
    """Holds within `with`, and then gives the process its own limit back."""

    def __enter__(self) -> "MemoryLimit":
        soft, hard = self._original = resource.getrlimit(resource.RLIMIT_DATA)
        # No other system reports the size that this limit counts.
        if psutil.LINUX:
            most = psutil.Process().memory_info().data + int(_SHARE_OF_FREE_RAM * max(0, host_memory.available()[0]))
            soft = most if soft == resource.RLIM_INFINITY else min(most, soft)
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        return self

    def __exit__(self, *_: object) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._original)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For loading a library. It may reserve memory for each core, which counts though it is never touched."""
        self.__exit__()
        yield
        self.__enter__()
