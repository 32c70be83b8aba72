"""Makes the next read of a file come from the disk."""

import os
from collections.abc import Iterable
from pathlib import Path


def drop_page_cache(paths: Iterable[Path]) -> None:
    for path in filter(Path.is_file, paths):
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
