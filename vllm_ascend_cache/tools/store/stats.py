"""`store stats`: entries, bytes and last use, for each namespace."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from typing import Any

from tqdm import tqdm

from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.storage.base import Entry, StorageBackend
from vllm_ascend_cache.storage.erasing import Staleness
from vllm_ascend_cache.tools.table import table

SHOWN_DIGITS = 12


@dataclass
class _Totals:
    entries: int = 0
    bytes: int = 0
    stale_entries: int = 0
    untagged_entries: int = 0
    last_used: float = 0


def scan(store: StorageBackend, with_times: bool) -> Iterator[list[Entry]]:
    with tqdm(unit=" entries", leave=False, disable=None) as progress:
        for entries in store.scan(with_times):
            yield entries
            progress.update(len(entries))


def run(store: StorageBackend) -> tuple[dict[str, Any], str]:
    models, staleness = store.models(), Staleness(store)
    # Under b"": entries whose header is damaged.
    totals: dict[bytes, _Totals] = {}
    for entry in (entry for entries in scan(store, with_times=True) for entry in entries):
        namespace = entry.header.identity.namespace if entry.header else b""
        own = totals.get(namespace) or totals.setdefault(namespace, _Totals())
        own.entries += 1
        own.bytes += entry.num_bytes
        own.stale_entries += staleness.is_stale(entry)
        own.untagged_entries += not (entry.header and entry.header.tag)
        own.last_used = max(own.last_used, entry.last_used or 0)
    rows = [
        {"namespace": namespace.hex() or None, "models": models.get(namespace, [])}
        | asdict(own)
        | {"last_used": _iso(own.last_used)}
        for namespace, own in sorted(totals.items(), key=lambda pair: -pair[1].bytes)
    ]
    count, size = sum(own.entries for own in totals.values()), sum(own.bytes for own in totals.values())
    lines = [f"{count:,} entries, {gib(size)}."]
    if rows:
        lines += ["", table(list(map(_cells, rows)), left=("Model", "Namespace", "Last use"))]
    return {"entries": count, "bytes": size, "namespaces": rows}, "\n".join(lines)


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _iso(seconds: float) -> str | None:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds") if seconds else None


def _cells(row: dict[str, Any]) -> dict[str, str]:
    return {
        "Model": ", ".join(map(printable, row["models"])) or "unknown",
        "Namespace": (row["namespace"] or "damaged")[:SHOWN_DIGITS],
        "Entries": f"{row['entries']:,}",
        "Size": gib(row["bytes"]),
        "Stale": f"{row['stale_entries']:,}",
        "Untagged": f"{row['untagged_entries']:,}",
        "Last use": row["last_used"] or "unknown",
    }
