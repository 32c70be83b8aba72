"""Memory that one engine's processes share. It has no name in any file system, so a crash leaves nothing behind."""

import ctypes
import mmap
import os
import secrets
from typing import NamedTuple

_MFD_CLOEXEC = 1


class Address(NamedTuple):
    path: str
    # Process and descriptor numbers are reused, and mean something else on another host. This is not.
    name: str


def create(size: int) -> tuple[int, Address]:
    """A descriptor of `size` zero bytes, outside /dev/shm's limit. The address holds for as long as it is open."""
    name = f"vllm-ascend-cache-{secrets.token_hex(8)}"
    # Pythons that were built for an old C library, such as conda-forge's, have no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, size)
    return descriptor, Address(f"/proc/{os.getpid()}/fd/{descriptor}", name)


def attach(address: Address, populate: bool = False) -> mmap.mmap:
    """Map all of it, or raise OSError. `populate` takes the page faults now."""
    # O_PATH pins whatever is there without opening it, so the file that is checked is the one that is mapped.
    pinned = os.open(address.path, os.O_PATH)
    try:
        path = f"/proc/self/fd/{pinned}"
        if address.name not in os.readlink(path):
            raise FileNotFoundError(f"{address.path} is not {address.name}")
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0))
    finally:
        os.close(pinned)
