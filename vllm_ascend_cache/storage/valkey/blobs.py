"""The small keys beside a store's entries: epochs, models' names and erasures."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from valkey import Valkey, exceptions

from vllm_ascend_cache.storage.epochs import new_epoch
from vllm_ascend_cache.storage.erasures import HEAD_BYTES, Erasures
from vllm_ascend_cache.storage.format import EPOCH_BYTES, NAMESPACE_BYTES, VERSION
from vllm_ascend_cache.storage.models import ModelRecord
from vllm_ascend_cache.storage.valkey.nodes import Nodes

PREFIX = f"vllm-ascend-cache:v{VERSION}:"

_ERASURES, _LOCK = f"{PREFIX}erasures", f"{PREFIX}erasures-lock"
_LOCK_SECONDS, _SECONDS_PER_TRY = 5, 0.05
# A model's record is renewed only now and then, and must outlive its entries.
_MODEL_EXTRA_SECONDS = 60
_NAMESPACE_KEY = re.compile(f"{PREFIX}(?:epoch|model):([0-9a-f]{{{2 * NAMESPACE_BYTES}}})")


class RecordKeys:
    """The part of `ValkeyStore` that touches no entry. Engines need no command for it that entries do not need."""

    def __init__(self, url: str, timeout: float, ttl: int) -> None:
        self.nodes = Nodes(url, timeout)
        self._ttl = ttl
        self._guarded = self.nodes.translating_errors
        self._erasures = Erasures()

    def epoch(self, namespace: bytes) -> bytes:
        key = epoch_key(namespace)
        with self._guarded():
            client = self.nodes.client_for(key)
            while not (epoch := self._get(key)) or len(epoch) != EPOCH_BYTES:
                if epoch is not None:
                    client.delete(key)
                client.set(key, new_epoch(), ex=self._ttl, nx=True)
            return epoch

    def find_epoch(self, namespace: bytes) -> bytes | None:
        epoch = self._get(epoch_key(namespace))
        return epoch if epoch and len(epoch) == EPOCH_BYTES else None

    def renew_epoch(self, namespace: bytes, reset_time: int = 0) -> None:
        with self._guarded():
            client = self.nodes.client_for(key := epoch_key(namespace))
            try:
                client.set(key, new_epoch(reset_time), ex=self._ttl)
            except exceptions.ResponseError:
                # A deletion works on a server that is out of memory too.
                client.delete(key)
                raise

    def name_model(self, namespace: bytes, names: list[str]) -> None:
        record, key = self._model(namespace).with_names(names), _model_key(namespace)
        record.ttl = self._ttl
        with self._guarded():
            self.nodes.client_for(key).set(key, record.encode(), ex=self._ttl + _MODEL_EXTRA_SECONDS)

    def models(self) -> dict[bytes, list[str]]:
        with self._guarded():
            keys = [key for _, key in self._scan(f"{PREFIX}[em]")]
        namespaces = {bytes.fromhex(match[1]) for match in map(_NAMESPACE_KEY.fullmatch, keys) if match}
        return {namespace: self._model(namespace).names for namespace in namespaces}

    def erasures(self) -> Erasures:
        known = self._erasures
        if self._erasures_field("head") != known.head:
            known = self._erasures = Erasures.decode(self._erasures_field("record"))
        return known

    def add_erasures(self, erasures: Erasures) -> None:
        with self._guarded(), self._locked():
            record = self.erasures().merged_with(erasures).encode()
            self.nodes.client_for(_ERASURES).hset(_ERASURES, mapping={"head": record[:HEAD_BYTES], "record": record})

    def _model(self, namespace: bytes) -> ModelRecord:
        return ModelRecord.decode(self._get(_model_key(namespace)))

    def _get(self, key: str) -> bytes | None:
        """The client's types cover its asynchronous twin too, so each reply needs a cast."""
        with self._guarded():
            return cast("bytes | None", self.nodes.client_for(key).get(key))

    def _erasures_field(self, name: str) -> bytes:
        with self._guarded():
            return cast("list[bytes | None]", self.nodes.client_for(_ERASURES).hmget(_ERASURES, [name]))[0] or b""

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The client's own lock needs scripts, and a transaction needs WATCH. Users' ACLs allow neither."""
        client = self.nodes.client_for(_LOCK)
        while not client.set(_LOCK, b"", ex=_LOCK_SECONDS, nx=True):
            time.sleep(_SECONDS_PER_TRY)
        try:
            yield
        finally:
            client.delete(_LOCK)

    def _scan(self, prefix: str) -> Iterator[tuple[Valkey, str]]:
        for client in self.nodes.primaries():
            # SCAN may return a key more than once.
            for key in set(client.scan_iter(f"{prefix}*", count=1000)):
                yield client, key.decode(errors="replace")


def epoch_key(namespace: bytes) -> str:
    return f"{PREFIX}epoch:{namespace.hex()}"


def _model_key(namespace: bytes) -> str:
    return f"{PREFIX}model:{namespace.hex()}"
