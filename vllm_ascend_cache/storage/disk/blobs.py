"""The small files beside a directory's entries: epochs, models' names and erasures."""

import os
import re
from contextlib import suppress
from pathlib import Path

from vllm_ascend_cache.storage.disk.index import transaction
from vllm_ascend_cache.storage.epochs import new_epoch
from vllm_ascend_cache.storage.erasures import HEAD_BYTES, Erasures
from vllm_ascend_cache.storage.format import EPOCH_BYTES, NAMESPACE_BYTES
from vllm_ascend_cache.storage.models import ModelRecord

_NAMESPACE = re.compile(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}")


class RecordFiles:
    """The part of `DiskStore` that touches no entry. It writes under the directory's lock."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._epochs, self._models, self._erasures_path = root / "epochs", root / "models", root / "erasures"
        self._erasures = Erasures()

    def create(self) -> None:
        self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
        for directory in (self.root, self.root / "blocks", self._epochs):
            directory.mkdir(0o700, exist_ok=True)

    def epoch(self, namespace: bytes) -> bytes:
        if epoch := self.find_epoch(namespace):
            return epoch
        self.create()
        with transaction(self.root):
            if not (epoch := self.find_epoch(namespace)):
                _write(self._epochs / namespace.hex(), epoch := new_epoch())
            return epoch

    def find_epoch(self, namespace: bytes) -> bytes | None:
        epoch = _read(self._epochs / namespace.hex(), EPOCH_BYTES + 1)
        return epoch if len(epoch) == EPOCH_BYTES else None

    def renew_epoch(self, namespace: bytes, reset_time: int = 0) -> None:
        self.create()
        try:
            with transaction(self.root):
                _write(self._epochs / namespace.hex(), new_epoch(reset_time))
        except OSError:
            # A deletion works on a full disk too.
            (self._epochs / namespace.hex()).unlink(missing_ok=True)
            if reset_time:
                raise
        finally:
            _sync(self._epochs)
        with suppress(OSError), transaction(self.root) as index:
            index.demote(namespace)

    def name_model(self, namespace: bytes, names: list[str]) -> None:
        if not set(names) <= set(self._model(namespace).names):
            self.create()
            with transaction(self.root):
                self._models.mkdir(0o700, exist_ok=True)
                _write(self._models / namespace.hex(), self._model(namespace).with_names(names).encode())

    def models(self) -> dict[bytes, list[str]]:
        names = {path.name for directory in (self._epochs, self._models) for path in directory.glob("*")}
        namespaces = map(bytes.fromhex, filter(_NAMESPACE.fullmatch, names))
        return {namespace: self._model(namespace).names for namespace in namespaces}

    def erasures(self) -> Erasures:
        known = self._erasures
        if _read(self._erasures_path, HEAD_BYTES) != known.head:
            known = self._erasures = Erasures.decode(_read(self._erasures_path))
        return known

    def add_erasures(self, erasures: Erasures) -> None:
        self.create()
        with transaction(self.root):
            _write(self._erasures_path, self.erasures().merged_with(erasures).encode(), is_synced=True)
            _sync(self.root)

    def _model(self, namespace: bytes) -> ModelRecord:
        return ModelRecord.decode(_read(self._models / namespace.hex()))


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
