"""A private directory in /dev/shm that goes when the last process that uses it does, however they end."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SHM = Path("/dev/shm")
_PREFIX = "vllm-ascend-cache-media-"

# It outlives its parent on purpose, in a session of its own and as nobody's child.
_JANITOR = """
import fcntl, os, shutil, sys
if not os.fork():
    fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_EX)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def create(parent: Path = SHM) -> Path:
    """This process uses it until it ends. Also removes any whose janitor was killed with its users."""
    for old in parent.glob(f"{_PREFIX}*"):
        _remove_if_unused(old)
    # It has another name until it is locked, so that nobody else's sweep can take it.
    new = Path(tempfile.mkdtemp(prefix=".", dir=parent))
    use(new)
    directory = new.rename(parent / f"{_PREFIX}{new.name[1:]}")
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-ISc", _JANITOR, str(directory)]
    subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True, check=True)
    return directory


def use(directory: Path) -> None:
    """Keep it for as long as this process lives."""
    fcntl.flock(os.open(directory, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_SH)


def _remove_if_unused(directory: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_uid == os.geteuid():
                shutil.rmtree(directory)
        finally:
            os.close(descriptor)
