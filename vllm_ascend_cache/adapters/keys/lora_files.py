"""What a LoRA adapter's files hold. Every function here may wait for the file system."""

import secrets
from contextlib import suppress
from typing import NamedTuple

from blake3 import blake3
from vllm.lora.request import LoRARequest

from vllm_ascend_cache.adapters.keys import model_files
from vllm_ascend_cache.common.weight_versions import MARK_BYTES
from vllm_ascend_cache.storage.fingerprint import Fingerprints, stamp
from vllm_ascend_cache.upstream import compat


class AdapterFiles(NamedTuple):
    stamp: bytes | None
    # Of their contents. None if they could not be read, or changed meanwhile.
    digest: bytes | None


def read(adapter: LoRARequest, fingerprints: Fingerprints) -> AdapterFiles:
    mark, digest = mark_of(adapter), None
    with suppress(OSError, ValueError):
        if mark and (path := model_files.local_path(adapter.lora_path)):
            digest = fingerprints.of_files(path, model_files.files_of(path))
    return AdapterFiles(mark, digest if mark == mark_of(adapter) else None)


def mark_of(adapter: LoRARequest) -> bytes | None:
    """Changes with the adapter's files, and is cheap. None if they are not on this machine."""
    if compat.is_tensorized(adapter):
        return None
    with suppress(OSError, ValueError):
        if (path := model_files.local_path(adapter.lora_path)) and (files := model_files.files_of(path)):
            stamps = [adapter.lora_int_id, adapter.is_3d_lora_weight, [(str(file), stamp(file)) for file in files]]
            return blake3(repr(stamps).encode()).digest(MARK_BYTES)
    return None


def unknown_mark() -> bytes:
    """For a load that no files account for. It equals no other."""
    return secrets.token_bytes(MARK_BYTES)
