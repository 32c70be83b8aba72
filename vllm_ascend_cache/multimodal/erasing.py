"""Tells an API server who owns a request's media now, whichever tier an erasure was made in."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from vllm_ascend_cache.multimodal.owners import Access, Owner
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.storage.erasure_watch import ErasureWatch
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import tenant_of

# A store forgets a name that is not repeated every minute.
_NAMING_SECONDS = 30


class MediaErasures:
    """With no storages it starts no thread, and nothing is ever erased."""

    def __init__(
        self,
        storages: Mapping[str, StorageBackend],
        namespace: bytes,
        model_names: list[str],
        drop: Callable[[Erasures], None],
    ) -> None:
        """`drop` takes erased entries out of this process's memory. Any thread may call it."""
        self._namespace, self._model_names, self._drop = namespace, model_names, drop
        self._watch = ErasureWatch(storages)
        self._known = known = self._watch.known
        known.on_change = lambda: drop(known.latest)
        self._closed = threading.Event()
        self._named = {name: threading.Event() for name in storages}
        for name, storage in storages.items():
            threading.Thread(
                target=self._name_model, args=(name, storage), name=f"media-{name}-name", daemon=True
            ).start()

    def wait(self, timeout: float) -> None:
        """Until each storage has been asked once."""
        deadline = time.monotonic() + timeout
        self._watch.wait(timeout)
        for named in self._named.values():
            named.wait(max(0, deadline - time.monotonic()))

    def access_for(self, salt: str | None) -> Access:
        hits = not salt or self._known.is_current
        return Access(Owner.after(self._known.latest, tenant_of(salt), self._namespace), hits)

    def after_writes_of(self, owner: Owner) -> None:
        """An erasure may have dropped its entries just before it wrote more."""
        if owner.is_erased(erasures := self._known.latest):
            self._drop(erasures)

    def close(self) -> None:
        self._closed.set()
        self._watch.close()

    def _name_model(self, name: str, storage: StorageBackend) -> None:
        """So `store clear` on any tier, for this model or for all, erases the media's namespace too."""
        while not self._closed.is_set():
            # The watch reports storage that does not answer.
            with suppress(Exception):
                storage.name_model(self._namespace, self._model_names)
            self._named[name].set()
            self._closed.wait(_NAMING_SECONDS)
