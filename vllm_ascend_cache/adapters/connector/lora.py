"""Puts a LoRA adapter's contents into its requests' block hashes, where vLLM puts only its name."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from blake3 import blake3

from vllm_ascend_cache.adapters.connector import namespace
from vllm_ascend_cache.common.weight_versions import MARK_BYTES, WeightVersions
from vllm_ascend_cache.storage.fingerprint import stamp

_UNKNOWN = b"\xff" * MARK_BYTES


def announcing(load: Callable[[Any], Any], weight_versions: WeightVersions) -> Callable[[Any], Any]:
    """In a worker, around the function that reads an adapter's files."""

    @functools.wraps(load)
    def load_adapter(adapter: Any) -> Any:
        before = _mark(adapter)
        loaded = load(adapter)
        after = _mark(adapter)
        weight_versions.adapter_loaded(adapter.lora_int_id, after if after and before in (None, after) else _UNKNOWN)
        return loaded

    return load_adapter


class Adapters:
    """In the scheduler. The files may have changed since the workers read them, and then say nothing of the KV."""

    def __init__(self, weight_versions: WeightVersions) -> None:
        self._weight_versions = weight_versions
        self._fingerprints = namespace.fingerprints()

    def salt(self, request: Any) -> Callable[[], bool]:
        """Rehash a new request. Returns a test of whether the workers' copy is the one that its hashes name."""
        adapter = request.lora_request
        mark, digest = _mark(adapter), None
        with suppress(OSError, ValueError):
            if path := namespace.local_path(adapter.lora_path):
                digest = self._fingerprints.of_files(path, namespace.files_of(path))

        def is_faithful() -> bool:
            return digest is not None and self._weight_versions.loaded_adapter(adapter.lora_int_id) in (None, mark)

        if mark is None or mark != _mark(adapter) or not (is_faithful() or adapter.load_inplace):
            digest = None
        # Without a digest, the device at least keeps apart what it can tell to be different.
        contents = digest or (self._weight_versions.loaded_adapter(adapter.lora_int_id) or b"") + (mark or b"") + b"?"
        # No salt that a client sends can pass for this one, since every request with an adapter gets this ending.
        request.cache_salt = f"{request.cache_salt or ''}\0{contents.hex()}"
        request.block_hashes.clear()
        request.update_block_hashes()
        return is_faithful


def _mark(adapter: Any) -> bytes | None:
    """Changes with the adapter's files. None if they are not on this machine."""
    with suppress(OSError, ValueError):
        if (path := namespace.local_path(adapter.lora_path)) and (files := namespace.files_of(path)):
            stamps = [adapter.lora_int_id, adapter.is_3d_lora_weight, [(str(file), stamp(file)) for file in files]]
            return blake3(repr(stamps).encode()).digest(MARK_BYTES)
    return None
