"""Reads large files with as few copies as the file system allows."""

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from vllm_ascend_cache.storage.format import Damaged

PAGE = 4096
# From the page cache, this much at a time is still in the processor's cache when it is checksummed.
READ_BYTES = 1 << 20
_DIRECT_READ_BYTES = 32 << 20
_MOST_BUFFERS = 1024  # IOV_MAX


def fill(descriptor: int, payload: Sequence[memoryview]) -> Iterator[memoryview]:
    """Read on into `payload`, and yield each part once it is full."""
    size = _DIRECT_READ_BYTES if _bypass_page_cache(descriptor, payload) else READ_BYTES
    per_call = min(max(1, size // (len(payload[0]) or 1)), _MOST_BUFFERS)
    for start in range(0, len(payload), per_call):
        parts = payload[start : start + per_call]
        try:
            count = os.readv(descriptor, parts)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # This device wants a coarser alignment.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
            count = os.readv(descriptor, parts)
        if count != sum(map(len, parts)):
            raise Damaged("it ends early")
        yield from parts


def _bypass_page_cache(descriptor: int, payload: Sequence[memoryview]) -> bool:
    """Unless the file's end is there already. It would cost a copy, and RAM for blocks that the host tier has too."""
    if any(len(part) % PAGE or np.frombuffer(part, np.uint8).ctypes.data % PAGE for part in payload):
        return False
    # Old kernels and some file systems can do neither, and some builds of Python have no RWF_NOWAIT.
    with suppress(OSError, AttributeError):
        try:
            os.preadv(descriptor, [bytearray(1)], os.fstat(descriptor).st_size - 1, os.RWF_NOWAIT)
        except BlockingIOError:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            return True
    return False
