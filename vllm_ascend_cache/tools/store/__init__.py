"""`vllm-ascend-cache store`: inspects, verifies or erases a disk tier or a shared store. Safe while engines run."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_ascend_cache.storage.base import StorageBackend

_ACTIONS = {
    "stats": "list the models and namespaces, with their entries, bytes and last use",
    "verify": "read and check every entry, and remove the damaged ones; exit with 1 if there were any",
    "clear": "erase every entry, or only the entries that match all the options",
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("store", help="inspect or erase a disk tier or a shared store", description=__doc__)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)
    for name, purpose in _ACTIONS.items():
        action = actions.add_parser(name, help=purpose, description=purpose)
        action.add_argument(
            "place",
            nargs="?",
            metavar="DIR|URL",
            help="a disk tier or a shared store (default: VLLM_ASCEND_CACHE_DISK_DIR or VLLM_ASCEND_CACHE_STORE_URL)",
        )
        action.add_argument("--json", action="store_true", help="print one JSON object instead of the text")
        if name == "clear":
            _add_selection(action)
    parser.set_defaults(run=run)


def _add_selection(clear: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = dict(action="append", type=_not_empty)
    clear.add_argument("--salt", metavar="S", help="only entries with this cache_salt; can be repeated", **several)
    clear.add_argument("--model", metavar="M", help="only this model or namespace; can be repeated", **several)
    clear.add_argument(
        "--older-than", metavar="AGE", type=_seconds, help="only entries not used for this long, such as 90m, 12h or 7d"
    )
    clear.add_argument("--stale", action="store_true", help="only entries made obsolete by a reset or an erasure")
    clear.add_argument(
        "--untagged", action="store_true", help="only entries from the first release, with no tenant tag"
    )
    clear.add_argument("--dry-run", action="store_true", help="count the entries, and change nothing")


def _not_empty(text: str) -> str:
    """An unset shell variable must not come to mean everything."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number with one of the units s, m, h, d and w, such as 7d")
    return float(match[1]) * _SECONDS[match[2]]


def run(args: argparse.Namespace) -> int:
    try:
        result, text = _act(_open(args.place), args)
    except (OSError, ValueError) as error:
        print(f"vllm-ascend-cache store {args.action}: {error}", file=sys.stderr)
        return 2
    print(json.dumps(result, indent=2) if args.json else text)
    return 1 if result.get("damaged") else 0


def _open(place: str | None) -> "StorageBackend":
    from vllm_ascend_cache import settings
    from vllm_ascend_cache.kv_offload import tier_specs
    from vllm_ascend_cache.storage.disk.store import SUBDIRECTORY, DiskStore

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


def _act(store: "StorageBackend", args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from tqdm import tqdm

    from vllm_ascend_cache.tools.store import clear, stats

    if args.action != "verify":
        return stats.run(store) if args.action == "stats" else clear.run(store, args)
    count, damaged = 0, []
    for name, problem in tqdm(store.verify(), unit=" entries", leave=False, disable=None):
        count += 1
        if problem:
            damaged.append({"name": name, "problem": problem})
    lines = [f"{one['name']!r}: {one['problem']}" for one in damaged]
    return {"entries": count, "damaged": damaged}, "\n".join([*lines, f"{count:,} entries, {len(damaged):,} damaged."])
