"""The small files beside a directory's entries: epochs, models' names and erasures."""

import os
import re
from contextlib import suppress
from pathlib import Path

from vllm_ascend_cache.storage.erasures import HEAD_BYTES, Erasures
from vllm_ascend_cache.storage.format import EPOCH_BYTES, NAMESPACE_BYTES
from vllm_ascend_cache.storage.models import ModelRecord

_NAMESPACE = re.compile(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}")


class RecordFiles:
    """Write under the directory's lock."""

    def __init__(self, root: Path) -> None:
        self._epochs, self._models, self._erasures_path = root / "epochs", root / "models", root / "erasures"
        self._erasures = Erasures()

    def epoch(self, namespace: bytes) -> bytes | None:
        epoch = _read(self._epochs / namespace.hex(), EPOCH_BYTES + 1)
        return epoch if len(epoch) == EPOCH_BYTES else None

    def write_epoch(self, namespace: bytes, epoch: bytes) -> bytes:
        _write(self._epochs / namespace.hex(), epoch)
        return epoch

    def remove_epoch(self, namespace: bytes) -> None:
        (self._epochs / namespace.hex()).unlink(missing_ok=True)

    def sync_epochs(self) -> None:
        _sync(self._epochs)

    def model(self, namespace: bytes) -> ModelRecord:
        return ModelRecord.decode(_read(self._models / namespace.hex()))

    def write_model(self, namespace: bytes, record: ModelRecord) -> None:
        self._models.mkdir(0o700, exist_ok=True)
        _write(self._models / namespace.hex(), record.encode())

    def namespaces(self) -> set[bytes]:
        names = (path.name for directory in (self._epochs, self._models) for path in directory.glob("*"))
        return set(map(bytes.fromhex, filter(_NAMESPACE.fullmatch, names)))

    def erasures(self) -> Erasures:
        known = self._erasures
        if _read(self._erasures_path, HEAD_BYTES) != known.head:
            known = self._erasures = Erasures.decode(_read(self._erasures_path))
        return known

    def write_erasures(self, erasures: Erasures) -> None:
        _write(self._erasures_path, erasures.encode(), is_synced=True)
        _sync(self._erasures_path.parent)


def _read(path: Path, limit: int = -1) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(limit)
    return b""


def _write(path: Path, contents: bytes, is_synced: bool = False) -> None:
    part = path.with_suffix(".part")
    with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        # After `sudo store clear`, the engines must still be able to read it.
        if (directory := path.parent.stat()).st_uid != os.fstat(file.fileno()).st_uid:
            os.fchown(file.fileno(), directory.st_uid, directory.st_gid)
        file.write(contents)
        if is_synced:
            file.flush()
            os.fsync(file)
    part.replace(path)


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
