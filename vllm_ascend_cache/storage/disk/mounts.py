"""Finds the NFS mount options under which hosts cannot share a directory."""

import os
from pathlib import Path

import psutil

# As the kernel lists them. With any of these, a failed lookup is not trusted the next time.
_FRESH_LOOKUPS = {"lookupcache=pos", "lookupcache=positive", "lookupcache=none", "noac", "acdirmax=0"}
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock"}


def advice(directory: Path) -> str | None:
    """What to change in the mount that holds `directory`, in whole sentences."""
    path = Path(os.path.realpath(directory))
    try:
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    except OSError:
        return None
    # Of two mounts in one place, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda one: len(one.mountpoint), default=None)
    if mount is None or mount.fstype not in ("nfs", "nfs4"):
        return None
    options, changes = set(mount.opts.split(",")), []
    if not options & _FRESH_LOOKUPS:
        changes.append(
            "Mount it with lookupcache=positive, or a block that another host has just written can stay hidden for "
            "a minute."
        )
    if local := sorted(options & _LOCAL_LOCKS):
        changes.append(f"Mount it without {' and '.join(local)}, or two hosts can damage the index.")
    if "nocto" in options:
        changes.append("Mount it without nocto, or this host can be late to see another's reset.")
    return " ".join([f"{mount.mountpoint} is on NFS.", *changes]) if changes else None
