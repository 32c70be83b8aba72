"""Opens the disk tier or the store, and runs the action on it."""

import argparse
import json
import os
import sys
from pathlib import Path

from tqdm import tqdm

from vllm_ascend_cache import settings
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.storage.disk.store import SUBDIRECTORY, DiskStore
from vllm_ascend_cache.tools.store import clear, stats


def run(args: argparse.Namespace) -> int:
    try:
        result, text = _act(_open(args.place), args)
    except (OSError, ValueError) as error:
        print(f"vllm-ascend-cache store {args.action}: {error}", file=sys.stderr)
        return 2
    print(json.dumps(result, indent=2) if args.json else text)
    return 1 if result.get("damaged") else 0


def _open(place: str | None) -> StorageBackend:
    if place is None:
        variables = [settings.variable(name) for name in ("disk_dir", "store_url")]
        if len(places := [value for name in variables if (value := os.getenv(name, "").strip())]) != 1:
            raise ValueError(f"name a directory or a URL, or set exactly one of {' and '.join(variables)}")
        (place,) = places
    if "://" in place:
        names = map(settings.variable, ("tier_timeout", "store_ttl"))
        return tier_specs.open_url(place, settings.parse({name: os.getenv(name, "") for name in names}))
    directory = Path(place).expanduser().absolute()
    store = DiskStore(directory.parent if directory.name == SUBDIRECTORY else directory)
    if not store.root.is_dir():
        raise ValueError(f"{str(directory)!r} holds no KV store: it has no directory {SUBDIRECTORY}")
    return store


def _act(store: StorageBackend, args: argparse.Namespace) -> tuple[dict[str, object], str]:
    if args.action != "verify":
        return stats.run(store) if args.action == "stats" else clear.run(store, args)
    count, damaged = 0, []
    for name, problem in tqdm(store.verify(), unit=" entries", leave=False, disable=None):
        count += 1
        if problem:
            damaged.append({"name": name, "problem": problem})
    lines = [f"{one['name']!r}: {one['problem']}" for one in damaged]
    return {"entries": count, "damaged": damaged}, "\n".join([*lines, f"{count:,} entries, {len(damaged):,} damaged."])
