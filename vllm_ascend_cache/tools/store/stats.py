"""`store stats`: entries, bytes and last use, for each namespace."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime, timezone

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


def run(store: StorageBackend) -> tuple[dict[str, object], str]:
    models, staleness = store.models(), Staleness(store)
    # Entries whose header is damaged are counted under b"".
    totals: dict[bytes, _Totals] = defaultdict(_Totals)
    for entry in (entry for entries in scan(store, with_times=True) for entry in entries):
        namespace = entry.header.identity.namespace if entry.header else b""
        own = totals[namespace]
        own.entries += 1
        own.bytes += entry.num_bytes
        own.stale_entries += staleness.is_stale(entry)
        own.untagged_entries += not (entry.header and entry.header.tag)
        own.last_used = max(own.last_used, entry.last_used or 0)
    rows, cells = [], []
    for namespace, own in sorted(totals.items(), key=lambda pair: -pair[1].bytes):
        names, last_used = models.get(namespace, []), _iso(own.last_used)
        rows.append({"namespace": namespace.hex() or None, "models": names, **asdict(own), "last_used": last_used})
        cells.append(_cells(namespace, names, own))
    count, size = sum(own.entries for own in totals.values()), sum(own.bytes for own in totals.values())
    lines = [f"{count:,} entries, {gib(size)}."]
    if rows:
        lines += ["", table(cells, left=("Model", "Namespace", "Last use"))]
    return {"entries": count, "bytes": size, "namespaces": rows}, "\n".join(lines)


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _iso(seconds: float) -> str | None:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds") if seconds else None


def _cells(namespace: bytes, names: list[str], own: _Totals) -> dict[str, str]:
    return {
        "Model": ", ".join(map(printable, names)) or "unknown",
        "Namespace": (namespace.hex() or "damaged")[:SHOWN_DIGITS],
        "Entries": f"{own.entries:,}",
        "Size": gib(own.bytes),
        "Stale": f"{own.stale_entries:,}",
        "Untagged": f"{own.untagged_entries:,}",
        "Last use": _iso(own.last_used) or "unknown",
    }
