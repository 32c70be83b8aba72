"""The files of a directory's entries. Nothing here consults the index."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

from vllm_ascend_cache.storage.disk.file_io import PAGE
from vllm_ascend_cache.storage.format import HEADER_BYTES, Damaged

_OUR_FILE = re.compile(r"([0-9a-f]{40})(\.part)?")


class EntryFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = str(directory)

    def path(self, name: str) -> str:
        return f"{self._directory}/{name[:2]}/{name}"

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    @contextmanager
    def reading(self, name: str) -> Iterator[tuple[int, bytes, int]]:
        """The file, its header, and the number of bytes after that. Raises FileNotFoundError."""
        path = self.path(name)
        try:
            with open(path, "rb", buffering=0) as file:
                header = file.read(HEADER_BYTES)
                yield file.fileno(), header, os.fstat(file.fileno()).st_size - len(header)
        except Damaged:
            # Its row stays, since a reader never waits for the index. The next write takes it over.
            with suppress(OSError):
                os.unlink(path)
            raise

    def start(self, name: str) -> BufferedWriter:
        """An unfinished file, to pass to `finish`."""
        path = self.path(name)
        Path(path).parent.mkdir(0o700, exist_ok=True)
        return open(os.open(f"{path}.part", os.O_WRONLY | os.O_CREAT, 0o600), "wb")

    def finish(self, name: str, file: BufferedWriter, contents: Iterable[bytes | memoryview]) -> None:
        path = self.path(name)
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), os.stat(f"{path}.part")):
                    return
            except (BlockingIOError, FileNotFoundError):
                return  # Another engine is writing it, has just done so, or has evicted it.
            try:
                file.truncate()
                file.writelines(contents)
                file.flush()
                with suppress(FileNotFoundError):
                    os.replace(f"{path}.part", path)
            except OSError:
                self.unlink(name)
                raise

    def unlink(self, name: str) -> None:
        # In this order, a writer's rename cannot slip between the two.
        for path in (f"{self.path(name)}.part", self.path(name)):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def starting_with(self, first_byte: int, parts: bool) -> dict[str, os.DirEntry[str]]:
        """Our files whose names start with this byte; with `parts`, unfinished ones too."""
        found, prefix = {}, f"{first_byte:02x}"
        with suppress(FileNotFoundError), os.scandir(f"{self._directory}/{prefix}") as files:
            for file in files:
                match = _OUR_FILE.fullmatch(file.name)
                if match and file.name.startswith(prefix) and (parts or not match[2]):
                    found[match[1]] = file
        return found


def stats(files: dict[str, os.DirEntry[str]]) -> dict[str, os.stat_result]:
    """Of those that are still there. Each may cost a read from the disk, which listing it did not."""
    found = {}
    for name, file in files.items():
        with suppress(FileNotFoundError):
            found[name] = file.stat(follow_symlinks=False)
    return found


def headers(files: dict[str, os.DirEntry[str]]) -> Iterator[tuple[str, bytes, os.stat_result]]:
    """Of those that are still there."""
    for name, file in files.items():
        with suppress(FileNotFoundError), open(file, "rb", buffering=0) as opened:
            yield name, opened.read(HEADER_BYTES), os.fstat(opened.fileno())


def on_disk(size: int) -> int:
    return size + -size % PAGE
