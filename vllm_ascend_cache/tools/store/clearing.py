"""The steps of `store clear` in one place. Each step is taken in every place before the next."""

import time
from collections import Counter

from vllm_ascend_cache.storage import erasing, known_erasures
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.erasures import EVERY_MODEL, EVERY_SALT, Erasures, row_of_model
from vllm_ascend_cache.tools.store.places import Place
from vllm_ascend_cache.tools.store.selection import Selection

# Engines may take the room that a sweep has made, and a store may be flushed again.
_TRIES = 3


class Clearing:
    def __init__(self, place: Place) -> None:
        self.place, self._storage = place, place.storage
        self.counts = Counter[str]()
        self.error: str | None = None
        self.models: dict[bytes, list[str]] = {}
        # With the resets that only an epoch records.
        self.earlier = Erasures()
        self._erasure: Erasures | None = None
        self._namespaces: set[bytes] = set()
        self._announced_at = 0.0
        self._own_sweep = b""

    def look(self, needs_models: bool) -> None:
        if self.place.absence:
            raise OSError(self.place.absence)
        self.models = self._storage.models() if needs_models else {}
        resets = {row_of_model(one): reset_time_of(self._storage.find_epoch(one)) for one in self.models}
        self.earlier = self._storage.erasures().merged_with(Erasures(resets))

    def announce(self, selection: Selection, unix_ms: int) -> None:
        namespaces = set(self.models) if selection.is_everything else selection.namespaces
        rows = [*selection.tenants, *map(row_of_model, namespaces)]
        if selection.is_everything and self.place.is_store:
            rows.append(EVERY_MODEL)
        # The record that this replaces no longer says who was erased.
        if self._storage.erasures().is_damaged:
            rows.append(EVERY_SALT)
        self._erasure, self._namespaces = Erasures(dict.fromkeys(rows, unix_ms)), namespaces & self.models.keys()
        was_due = self._storage.due_sweep()
        self._write(selection, self._erasure)
        self._own_sweep = b"" if was_due else self._storage.due_sweep()

    def sweep(self, selection: Selection) -> None:
        self.counts += selection.sweep(self._storage, self._erasure)
        self._storage.end_sweep(self._own_sweep)

    def confirm(self, selection: Selection) -> None:
        """A place must hold the erasure until every engine has read it, or has stopped trusting its last reading."""
        if not self._erasure:
            return
        for _ in range(_TRIES):
            time.sleep(max(0, self._announced_at + known_erasures.TRUSTED_SECONDS - time.monotonic()))
            if not self._erasure.beyond(self._storage.erasures()).times:
                return
            self._write(selection, self._erasure)
        raise OSError("it keeps losing its record of erasures. Give a store maxmemory-policy volatile-lru")

    def _write(self, selection: Selection, erasure: Erasures) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                erasing.announce(self._storage, erasure, self._namespaces)
                break
            except OSError as error:
                if not tries_left:
                    raise OSError(f"the erasure could not be recorded, so engines still hit: {error}") from None
                # Full storage takes the announcement once the bytes have gone.
                removed = selection.sweep(self._storage, announced=None)
                self.counts.update(entries=removed["entries"], bytes=removed["bytes"])
        self._announced_at = time.monotonic()
