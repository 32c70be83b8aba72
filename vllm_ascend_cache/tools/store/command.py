"""Runs the action, and prints its result."""

import argparse
import json
import sys
from collections.abc import Mapping
from typing import cast

from tqdm import tqdm

from vllm_ascend_cache import settings
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.tools.store import clear, places, stats


def run(args: argparse.Namespace) -> int:
    try:
        result, text = _act(args)
    except (OSError, ValueError) as error:
        _complain(args, error)
        return 2
    print(json.dumps(result, indent=2) if args.json else text)
    errors = cast("Mapping[str, str]", result.get("errors", {}))
    for place, problem in errors.items():
        _complain(args, f"{stats.printable(place)} is not cleared; run the command again. {problem}")
    return 2 if errors else 1 if result.get("damaged") else 0


def _complain(args: argparse.Namespace, problem: object) -> None:
    print(f"vllm-ascend-cache store {args.action}: {problem}", file=sys.stderr)


def _act(args: argparse.Namespace) -> tuple[dict[str, object], str]:
    if args.action == "clear":
        return clear.run(_all_places(args.places), args)
    storage = _one_place(args.place).storage
    return stats.run(storage) if args.action == "stats" else _verify(storage)


def _all_places(addresses: list[str]) -> list[places.Place]:
    fields = ("disk_dir", "store_url", "processor_dir")
    if not (found := list(map(places.named, addresses)) or places.of_environment(*fields)):
        raise ValueError(f"name a directory or a URL, or set one of {', '.join(map(settings.variable, fields))}")
    return list({place.name: place for place in found}.values())


def _one_place(address: str | None) -> places.Place:
    if address is not None:
        return places.named(address)
    fields = ("disk_dir", "store_url")
    if len(found := places.of_environment(*fields)) != 1:
        variables = " and ".join(map(settings.variable, fields))
        raise ValueError(f"name a directory or a URL, or set exactly one of {variables}")
    if found[0].absence:
        raise ValueError(found[0].absence)
    return found[0]


def _verify(storage: StorageBackend) -> tuple[dict[str, object], str]:
    count, damaged = 0, []
    for name, problem in tqdm(storage.verify(), unit=" entries", leave=False, disable=None):
        count += 1
        if problem:
            damaged.append({"name": name, "problem": problem})
    lines = [f"{one['name']!r}: {one['problem']}" for one in damaged]
    return {"entries": count, "damaged": damaged}, "\n".join([*lines, f"{count:,} entries, {len(damaged):,} damaged."])
