"""How much RAM this process may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_ascend_cache.common.sizes import gib

_ROOT = Path("/")
# Each version of cgroups: its mount, and the names of its limit, its usage and the page cache within that usage.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
# What the engine is left for everything else.
MARGIN = 512 << 20


class NotEnoughMemory(ValueError):
    pass


def available() -> tuple[int, str]:
    """Bytes, and the words for what sets that bound."""
    limits = ((room, "left under this container's memory limit") for room in _cgroup_rooms())
    return min([(psutil.virtual_memory().available, "of RAM is free"), *limits])


def require(size: int, purpose: str) -> None:
    """Shared memory that the kernel cannot back would end the engine later, with SIGBUS or the OOM killer."""
    room, bound = available()
    if size > room - MARGIN:
        raise NotEnoughMemory(f"{purpose} needs {gib(size)} and a margin of {gib(MARGIN)}; only {gib(room)} {bound}.")


def _cgroup_rooms() -> Iterator[int]:
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in _CGROUPS.keys() & controllers.split(","):
                mount, limit, usage, cache = _CGROUPS[controller]
                # Every ancestor's limit binds. A container may see only the mount's root, which is its own group.
                for group in (own := Path(path.lstrip("/")), *own.parents):
                    directory = _ROOT / mount / group
                    with suppress(OSError, ValueError):  # No such group, or a limit of "max".
                        stat = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
                        used = int((directory / usage).read_text()) - sum(int(stat.get(name, 0)) for name in cache)
                        yield int((directory / limit).read_text()) - used
