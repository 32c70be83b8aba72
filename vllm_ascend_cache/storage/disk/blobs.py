"""The small files beside a directory's entries."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vllm_ascend_cache.storage.blobs import Blob
from vllm_ascend_cache.storage.disk.index import transaction
from vllm_ascend_cache.storage.format import NAMESPACE_BYTES

_NAMESPACE = re.compile(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}")
_FOLDERS = {"epoch": "epochs", "model": "models"}


class BlobFiles:
    """`Blobs` in a directory. They are written under its lock, and survive a power cut."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def create(self) -> None:
        self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
        for directory in (self._root, self._root / "blocks", self._root / "epochs"):
            directory.mkdir(0o700, exist_ok=True)

    def read(self, blob: Blob, limit: int | None = None) -> bytes:
        with suppress(FileNotFoundError), self._path(blob).open("rb") as file:
            return file.read(limit)
        return b""

    def update(self, blob: Blob, change: Callable[[bytes], bytes]) -> bytes:
        # A sweep may hold the lock for long.
        if (old := self.read(blob)) and change(old) == old:
            return old
        self.create()
        with transaction(self._root):
            old = self.read(blob)
            if (new := change(old)) != old:
                _write(self._path(blob), new)
            return new

    def remove(self, blob: Blob) -> None:
        with suppress(FileNotFoundError):
            self._path(blob).unlink()
            _sync(self._path(blob).parent)

    def namespaces(self) -> set[bytes]:
        names = (path.name for folder in _FOLDERS.values() for path in (self._root / folder).glob("*"))
        return set(map(bytes.fromhex, filter(_NAMESPACE.fullmatch, names)))

    def _path(self, blob: Blob) -> Path:
        return self._root / _FOLDERS[blob.kind] / blob.namespace.hex() if blob.namespace else self._root / blob.kind


def _write(path: Path, contents: bytes) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    part = path.with_suffix(".part")
    with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        # After `sudo store clear`, the engines must still be able to read it.
        if (directory := path.parent.stat()).st_uid != os.fstat(file.fileno()).st_uid:
            os.fchown(file.fileno(), directory.st_uid, directory.st_gid)
        file.write(contents)
        file.flush()
        os.fsync(file)
    part.replace(path)
    _sync(path.parent)


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
