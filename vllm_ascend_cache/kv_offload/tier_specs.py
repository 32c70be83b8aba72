"""The tiers below the host that the settings ask for."""

import os
import re
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_ascend_cache.common import host_memory
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.settings import SettingError, Settings, variable
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.storage.disk import mounts
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.known_erasures import STORE

if TYPE_CHECKING:
    from vllm_ascend_cache.storage.valkey.store import ValkeyStore

DISK = "disk"
# Without --kv-offloading-size, the host tier only stages blocks for the lower ones.
MOST_STAGING_BYTES = 8 << 30
VALKEY_CLIENT = "valkey[libvalkey]>=6.1.1,<7"


class TierSpec(NamedTuple):
    name: str
    storage: StorageBackend
    capacity: int | None = None
    write_rate: float | None = None


def staging_bytes() -> int:
    return min(MOST_STAGING_BYTES, host_memory.available()[0] // 4)


def names(options: Settings) -> list[str]:
    return [name for name, is_set in [(DISK, options.disk_dir), (STORE, options.store_url)] if is_set]


def open_all(options: Settings) -> list[TierSpec]:
    """The nearest first. Touches no storage."""
    found = []
    if options.disk_dir:
        disk = DiskStore(options.disk_dir, options.disk_size, options.priority_share)
        found.append(TierSpec(DISK, disk, options.disk_size, options.disk_write_rate))
    if options.store_url:
        found.append(TierSpec(STORE, open_url(options.store_url.get_secret_value(), options)))
    return found


def open_url(url: str, options: Settings) -> "ValkeyStore":
    """Raises ValueError, with no part of `url`."""
    remedy = f"pip install '{VALKEY_CLIENT}'"
    try:
        version = metadata.version("valkey")
        if not (6, 1, 1) <= tuple(map(int, re.findall(r"\d+", version)[:3])) < (7,):
            raise ValueError(f"version {version} of the valkey client is not supported: {remedy}")
        from vllm_ascend_cache.storage.valkey.store import ValkeyStore
    except ImportError:
        raise ValueError(f"it needs the valkey client: {remedy}") from None
    return ValkeyStore(url, options.tier_timeout, options.store_ttl)


def check(options: Settings) -> None:
    """Before the model loads: a mistake raises SettingError, and a fault that may pass draws a warning."""
    if options.disk_dir:
        check_directory(options.disk_dir, "disk_dir")
        _check_apart(options.disk_dir, options.processor_dir)
        if advice := mounts.advice(options.disk_dir):
            logger.warning("If several hosts share %s: %s", variable("disk_dir"), advice)
    if options.store_url:
        _check_store(options.store_url.get_secret_value(), options)


def check_directory(directory: Path, field: str) -> None:
    disk, setting = DiskStore(directory), f"{variable(field)}={str(directory)!r}"
    try:
        disk.create()
    except OSError as error:
        if not os.path.isdir(directory):
            raise SettingError(f"{setting} is not allowed: it is no directory, and none can be made: {error}") from None
    # Whoever can write entries decides what the model sees.
    if os.path.exists(disk.root) and ((stat := disk.root.stat()).st_mode & 0o022 or stat.st_uid != os.geteuid()):
        raise SettingError(f"{setting} is not allowed: {disk.root} must be this user's, and writable by no other.")
    if not os.access(disk.root, os.W_OK):
        logger.warning("%s cannot be written, so it serves only what it holds already.", setting)


def _check_apart(disk_dir: Path, processor_dir: Path | None) -> None:
    """A directory has one budget and one order of eviction, so the smaller budget would evict the other's entries."""
    if processor_dir and os.path.isdir(processor_dir) and disk_dir.samefile(processor_dir):
        raise SettingError(
            f"{variable('processor_dir')} and {variable('disk_dir')} are the same directory, where each cache would "
            f"evict the other's entries. Give one its own, such as {str(disk_dir / 'media')!r}."
        )


def _check_store(url: str, options: Settings) -> None:
    try:
        store = open_url(url, options)
    except ValueError as error:
        raise SettingError(f"{variable('store_url')} is not allowed: {error}.") from None
    from vllm_ascend_cache.storage.valkey.nodes import Refused

    try:
        store.maintain()
        if advice := store.advice():
            logger.warning("The KV store at %s %s.", store.nodes.name, advice)
    except Refused as error:
        problem = "check its address, user, password, permissions and certificates"
        raise SettingError(f"{variable('store_url')} was refused; {problem}. {error}") from None
    except OSError as error:
        logger.warning("The KV store is down, and will be used once it answers. %s", error)
    finally:
        store.close()
