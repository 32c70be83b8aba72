"""What every disk and store records beside its entries: epochs, models' names, erasures and a sweep that is due."""

import secrets

from vllm_ascend_cache.storage.blobs import Blob, Blobs
from vllm_ascend_cache.storage.epochs import new_epoch, reset_time_of
from vllm_ascend_cache.storage.erasures import HEAD_BYTES, Erasures
from vllm_ascend_cache.storage.format import EPOCH_BYTES
from vllm_ascend_cache.storage.models import ModelRecord

_ERASURES, _SWEEP = Blob("erasures"), Blob("sweep")


class Records:
    def __init__(self, blobs: Blobs, entry_ttl: int | None = None) -> None:
        """`entry_ttl` is for storage whose entries expire."""
        self._blobs = blobs
        self._entry_ttl = entry_ttl
        self._erasures = Erasures()

    def epoch(self, namespace: bytes) -> bytes:
        """The namespace's present epoch. If it is lost, a new one is made, so older entries are never found again."""
        if epoch := self.find_epoch(namespace):
            return epoch
        new = new_epoch(self.erasures().reset_time(namespace))
        return self._blobs.update(Blob("epoch", namespace), lambda old: old if len(old) == EPOCH_BYTES else new)

    def find_epoch(self, namespace: bytes) -> bytes | None:
        """As `epoch`, but writes nothing."""
        epoch = self._blobs.read(Blob("epoch", namespace), EPOCH_BYTES + 1)
        return epoch if len(epoch) == EPOCH_BYTES else None

    def renew_epoch(self, namespace: bytes, reset_time: int = 0) -> None:
        """Put all the namespace's entries out of every engine's reach, unless the reset at that time has done so.

        Full storage does that too, but raises OSError because it cannot record `reset_time` for the other engines.
        """
        new = new_epoch(reset_time or self.erasures().reset_time(namespace))

        def renewed(old: bytes) -> bytes:
            return old if len(old) == EPOCH_BYTES and 0 < reset_time <= reset_time_of(old) else new

        try:
            self._blobs.update(Blob("epoch", namespace), renewed)
        except OSError:
            self._blobs.remove(Blob("epoch", namespace))
            if reset_time:
                raise

    def erasures(self) -> Erasures:
        """The same object for as long as they have not changed."""
        known = self._erasures
        if self._blobs.read(_ERASURES, HEAD_BYTES)[:HEAD_BYTES] != known.head:
            known = self._erasures = Erasures.decode(self._blobs.read(_ERASURES))
        return known

    def add_erasures(self, erasures: Erasures) -> None:
        self._blobs.update(_ERASURES, lambda old: Erasures.decode(old).merged_with(erasures).encode())

    def due_sweep(self) -> bytes:
        """Not empty while erased bytes may remain. Pass it to `end_sweep` after a sweep that began later."""
        return self._blobs.read(_SWEEP)

    def order_sweep(self) -> None:
        self._blobs.update(_SWEEP, lambda _: secrets.token_hex(8).encode())

    def end_sweep(self, due: bytes) -> None:
        if due and due == self.due_sweep():
            self._blobs.remove(_SWEEP)

    def name_model(self, namespace: bytes, names: list[str]) -> None:
        """Repeat it at least once a minute."""

        def named(old: bytes) -> bytes:
            return ModelRecord.decode(old).with_names(names).model_copy(update={"ttl": self._entry_ttl}).encode()

        self._blobs.update(Blob("model", namespace), named)

    def model(self, namespace: bytes) -> ModelRecord:
        return ModelRecord.decode(self._blobs.read(Blob("model", namespace)))

    def models(self) -> dict[bytes, list[str]]:
        """Each namespace that engines use, with its model's names if one has recorded them."""
        return {namespace: self.model(namespace).names for namespace in self._blobs.namespaces()}
