"""The small keys beside a store's entries."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from valkey import Valkey
from valkey.exceptions import NoPermissionError

from vllm_ascend_cache.storage.blobs import Blob
from vllm_ascend_cache.storage.erasures import HEAD_BYTES
from vllm_ascend_cache.storage.format import NAMESPACE_BYTES, VERSION
from vllm_ascend_cache.storage.valkey.nodes import Nodes

PREFIX = f"vllm-ascend-cache:v{VERSION}:"

_LOCK = f"{PREFIX}erasures-lock"
_LOCK_SECONDS, _SECONDS_PER_TRY = 5, 0.05
# A model's record is renewed only now and then, and must outlive its entries.
_MODEL_EXTRA_SECONDS = 60
_NAMESPACE_KEY = re.compile(f"{PREFIX}(?:epoch|model):([0-9a-f]{{{2 * NAMESPACE_BYTES}}})")


class BlobKeys:
    """`Blobs` in a store. Engines need no command for them that entries do not need.

    The erasures never expire, and are a hash, so that their start can be read alone. The others live as entries do.
    The client's types cover its asynchronous twin too, so each reply needs a cast.
    """

    def __init__(self, nodes: Nodes, ttl: int) -> None:
        self._nodes = nodes
        self._ttl = ttl

    def read(self, blob: Blob, limit: int | None = None) -> bytes:
        with self._nodes.translating_errors():
            client = self._nodes.client_for(key := blob_key(blob))
            if blob.kind != "erasures":
                return cast("bytes | None", client.get(key)) or b""
            field = "head" if limit is not None and limit <= HEAD_BYTES else "record"
            return cast("list[bytes | None]", client.hmget(key, [field]))[0] or b""

    def update(self, blob: Blob, change: Callable[[bytes], bytes]) -> bytes:
        with self._nodes.translating_errors():
            client = self._nodes.client_for(key := blob_key(blob))
            if blob.kind == "erasures":
                with self._locked():
                    new = change(self.read(blob))
                    client.hset(key, mapping={"head": new[:HEAD_BYTES], "record": new})
                return new
            ttl = self._ttl + (_MODEL_EXTRA_SECONDS if blob.kind == "model" else 0)
            while True:
                old = cast("bytes | None", client.get(key))
                new = change(old or b"")
                if (new == old and blob.kind != "model") or client.set(key, new, ex=ttl, nx=old is None):
                    return new

    def remove(self, blob: Blob) -> None:
        with self._nodes.translating_errors():
            self._nodes.client_for(key := blob_key(blob)).delete(key)

    def namespaces(self) -> set[bytes]:
        with self._nodes.translating_errors():
            keys = [key for _, key in scan_keys(self._nodes, f"{PREFIX}[em]")]
        return {bytes.fromhex(match[1]) for match in map(_NAMESPACE_KEY.fullmatch, keys) if match}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The client's own lock needs scripts, and a transaction needs WATCH. Users' ACLs allow neither."""
        client = self._nodes.client_for(_LOCK)
        while not client.set(_LOCK, b"", ex=_LOCK_SECONDS, nx=True):
            time.sleep(_SECONDS_PER_TRY)
        try:
            yield
        finally:
            client.delete(_LOCK)


def blob_key(blob: Blob) -> str:
    return f"{PREFIX}{blob.kind}:{blob.namespace.hex()}" if blob.namespace else f"{PREFIX}{blob.kind}"


def scan_keys(nodes: Nodes, prefix: str) -> Iterator[tuple[Valkey, str]]:
    for client in nodes.primaries():
        try:
            # SCAN may return a key more than once.
            keys = set(client.scan_iter(f"{prefix}*", count=1000))
        except NoPermissionError as error:
            # Not `Unreachable`, which would suspend a tier whose reads and writes work.
            raise PermissionError(f"{nodes.name}: {error}") from None
        for key in keys:
            yield client, key.decode(errors="replace")
