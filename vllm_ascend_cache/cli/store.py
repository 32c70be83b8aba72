"""`vllm-ascend-cache store`: look into, check or empty a disk tier or a shared store. Safe beside running engines."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_ascend_cache.storage.base import StorageBackend

_ACTIONS = {
    "stats": "count the entries and their bytes",
    "verify": "read and check every entry, and remove the damaged ones; exit with 1 if there were any",
    "clear": "remove every entry, of every model",
}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("store", help="inspect or empty a disk tier or a store", description=__doc__)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)
    for name, purpose in _ACTIONS.items():
        action = actions.add_parser(name, help=purpose, description=purpose)
        action.add_argument(
            "place",
            nargs="?",
            metavar="DIR|URL",
            help="default: VLLM_ASCEND_CACHE_DISK_DIR or VLLM_ASCEND_CACHE_STORE_URL, whichever is set",
        )
        action.add_argument("--json", action="store_true", help="print an object in place of the text")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    try:
        result, text = _act(_open(args.place), args.action)
    except (OSError, ValueError) as error:
        print(f"vllm-ascend-cache store {args.action}: {error}", file=sys.stderr)
        return 2
    print(json.dumps(result, indent=2) if args.json else text)
    return 1 if result.get("damaged") else 0


def _open(place: str | None) -> "StorageBackend":
    from vllm_ascend_cache import settings
    from vllm_ascend_cache.kv_offload import tier_specs
    from vllm_ascend_cache.storage.disk import SUBDIRECTORY, DiskStore

    if place is None:
        variables = [settings.variable(name) for name in ("disk_dir", "store_url")]
        if len(places := [value for name in variables if (value := os.getenv(name, "").strip())]) != 1:
            raise ValueError(f"name a directory or a URL, or set exactly one of {' and '.join(variables)}")
        (place,) = places
    if "://" in place:
        timeout = settings.variable("tier_timeout")
        return tier_specs.open_url(place, settings.parse({timeout: os.getenv(timeout, "")}))
    directory = Path(place).expanduser().absolute()
    store = DiskStore(directory.parent if directory.name == SUBDIRECTORY else directory)
    if not store.root.is_dir():
        raise ValueError(f"{str(directory)!r} holds no KV store: it has no directory {SUBDIRECTORY}")
    return store


def _act(store: "StorageBackend", action: str) -> tuple[dict[str, Any], str]:
    from tqdm import tqdm

    from vllm_ascend_cache.common.sizes import gib

    if action != "verify":
        count, size = store.usage() if action == "stats" else store.clear()
        return {"entries": count, "bytes": size}, f"{'Removed ' * (action == 'clear')}{count:,} entries, {gib(size)}."
    count, damaged = 0, []
    for name, problem in tqdm(store.verify(), unit=" entries", leave=False, disable=None):
        count += 1
        if problem:
            damaged.append({"name": name, "problem": problem})
    lines = [f"{one['name']!r}: {one['problem']}" for one in damaged]
    return {"entries": count, "damaged": damaged}, "\n".join([*lines, f"{count:,} entries, {len(damaged):,} damaged."])
