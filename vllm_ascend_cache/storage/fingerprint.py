"""Digests of the files that hold weights."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

# A file can change again within its timestamps' resolution without that showing in them.
_SETTLED_NS = 2 * 10**9
_CHUNK = 8 << 20

Stamp = str


class FileChanged(ValueError):
    pass


def stamp(path: Path) -> Stamp:
    """Changes whenever the contents may have. Nobody can set a ctime back."""
    stat = path.stat()
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


class Fingerprints:
    """Hashes a file whole once, and then remembers it by its stamp, in `directory` if that can be written."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._known: dict[tuple[Path, Stamp], bytes] = {}

    def of_files(self, root: Path, paths: Iterable[Path]) -> bytes:
        """Covers their contents and their names within `root`, but not where `root` is."""
        digest = blake3()
        for path in sorted(paths):
            digest.update(os.fsencode(path.relative_to(root)) + b"\0" + self.of_file(path))
        return digest.digest()

    def of_file(self, path: Path) -> bytes:
        path = path.resolve()
        before = stamp(path)
        if digest := self._known.get((path, before)):
            return digest
        note = self._directory / blake3(os.fsencode(path)).hexdigest(20)
        is_settled = time.time_ns() - path.stat().st_ctime_ns > _SETTLED_NS
        digest = _recall(note, before)
        if digest is None:
            digest = _hash(path)
            if stamp(path) != before:
                raise FileChanged(f"{path} changed while it was being read")
            if is_settled:
                _remember(note, before, digest)
        if is_settled:
            self._known[path, before] = digest
        return digest


def _hash(path: Path) -> bytes:
    digest, buffer = blake3(max_threads=min(8, len(os.sched_getaffinity(0)))), memoryview(bytearray(_CHUNK))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.digest()


def _sealed(of_stamp: Stamp, digest: bytes) -> bytes:
    """A note holds for one stamp and one version of this format, and shows any damage."""
    return digest + blake3(b"fingerprint 1\0" + of_stamp.encode() + digest).digest()


def _recall(note: Path, of_stamp: Stamp) -> bytes | None:
    with suppress(OSError), note.open("rb") as file:
        if (sealed := file.read(65)) == _sealed(of_stamp, sealed[:32]):
            return sealed[:32]
    return None


def _remember(note: Path, of_stamp: Stamp, digest: bytes) -> None:
    with suppress(OSError):
        note.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(os.open(note, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(_sealed(of_stamp, digest))
