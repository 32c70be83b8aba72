"""Opens the directories and stores that the command is given, or that the environment names."""

import os
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_cache import settings
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.storage.disk.store import SUBDIRECTORY, DiskStore
from vllm_ascend_cache.tools.passwords import may_hold_password


class Place(NamedTuple):
    # It holds no secret.
    name: str
    storage: StorageBackend
    is_store: bool
    # For a directory: why there is nothing to open.
    absence: str | None = None
    may_be_absent: bool = False


def named(address: str) -> Place:
    if "://" in address:
        return _store(address)
    if (place := _directory(address)).absence:
        secret = "an argument is neither a directory that holds a KV store nor a URL such as valkey://:PASSWORD@HOST"
        raise ValueError(secret if may_hold_password(address) else place.absence)
    return place


def of_environment(*fields: str) -> list[Place]:
    given = {field: value for field in fields if (value := os.getenv(settings.variable(field), "").strip())}
    return [
        # Only an engine with a multimodal model creates the processor directory.
        _store(value) if field == "store_url" else _directory(value)._replace(may_be_absent=field == "processor_dir")
        for field, value in given.items()
    ]


def _store(url: str) -> Place:
    names = map(settings.variable, ("tier_timeout", "store_ttl"))
    store = tier_specs.open_url(url, settings.parse({name: os.getenv(name, "") for name in names}))
    return Place(store.nodes.address, store, is_store=True)


def _directory(path: str) -> Place:
    directory = Path(path).expanduser().absolute()
    disk = DiskStore(directory.parent if directory.name == SUBDIRECTORY else directory)
    absence = f"{str(directory)!r} holds no KV store: it has no directory {SUBDIRECTORY}"
    return Place(str(disk.root.parent), disk, is_store=False, absence=None if disk.root.is_dir() else absence)
