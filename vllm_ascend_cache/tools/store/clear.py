"""`store clear`: chooses entries, tells the engines where that is an erasure, and removes the bytes."""

import argparse
import time
from collections import Counter

from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.storage import erasing
from vllm_ascend_cache.storage.base import Entry, StorageBackend
from vllm_ascend_cache.storage.tags import tenant_of
from vllm_ascend_cache.tools.store.stats import SHOWN_DIGITS, printable, scan


class _Selection:
    """An entry must meet every option that was given."""

    def __init__(self, store: StorageBackend, args: argparse.Namespace) -> None:
        self._store, self._args = store, args
        self._tenants = set(map(tenant_of, args.salt or ()))
        self._namespaces = {namespace for name in args.model or () for namespace in _namespaces_of(store, name)}
        self._used_before = None if args.older_than is None else time.time() - args.older_than
        # Any other clearing only frees room, and an engine that still has a block may write it again.
        self.is_erasure = self._used_before is None and not args.stale and not args.untagged
        self.is_everything = self.is_erasure and not self._tenants and not self._namespaces
        self._is_announced = False

    def announce(self) -> None:
        if self._tenants:
            erasing.erase_tenants(self._store, self._tenants)
        else:
            erasing.reset_namespaces(self._store, self._namespaces or self._store.models())
        self._is_announced = True

    def sweep(self) -> Counter[str]:
        store, counts = self._store, Counter[str]()
        if self.is_everything:
            counts["entries"], counts["bytes"] = store.usage() if self._args.dry_run else store.clear()
            return counts
        # After the announcement, engines write new entries for the same salt or model. Those stay.
        staleness = erasing.Staleness(store) if self._args.stale or self._is_announced else None
        for entries in scan(store, with_times=self._used_before is not None):
            matching = (entry for entry in entries if self._matches(entry, counts))
            chosen = list(matching if staleness is None else filter(staleness.is_stale, matching))
            if not self._args.dry_run:
                store.remove([entry.name for entry in chosen])
            counts.update(entries=len(chosen), bytes=sum(entry.num_bytes for entry in chosen))
        return counts

    def _matches(self, entry: Entry, counts: Counter[str]) -> bool:
        tag = entry.header and entry.header.tag
        if self._tenants and not (tag and tag.tenant in self._tenants):
            counts["unattributed"] += not tag
            return False
        if self._namespaces and not (entry.header and entry.header.identity.namespace in self._namespaces):
            return False
        if self._used_before is not None:
            counts["age_unknown"] += entry.last_used is None
            if entry.last_used is None or entry.last_used >= self._used_before:
                return False
        return not (self._args.untagged and tag)


def run(store: StorageBackend, args: argparse.Namespace) -> tuple[dict[str, object], str]:
    if args.salt and (args.model or args.untagged):
        reason = "a salt is erased for every model" if args.model else "an untagged entry has no known salt"
        raise ValueError(f"--salt cannot be given with {'--model' if args.model else '--untagged'}: {reason}")
    selection, counts = _Selection(store, args), Counter[str]()
    if selection.is_erasure and not args.dry_run:
        try:
            selection.announce()
        except OSError:
            # Full storage takes the announcement once it has room.
            counts = selection.sweep()
            del counts["unattributed"]
            selection.announce()
    counts += selection.sweep()

    result: dict[str, object] = {"entries": counts["entries"], "bytes": counts["bytes"]}
    lines = [f"{'Would remove' if args.dry_run else 'Removed'} {counts['entries']:,} entries, {gib(counts['bytes'])}."]
    if args.salt:
        result["unattributed"] = counts["unattributed"]
    if counts["unattributed"]:
        lines.append(
            f"{counts['unattributed']:,} entries have no tag that says whose they are. "
            "A salt that is erased hits none of them. To remove them all, run store clear --untagged."
        )
    if counts["age_unknown"]:
        result["age_unknown"] = counts["age_unknown"]
        lines.append(f"{counts['age_unknown']:,} entries of unknown age stay. A store's user needs the right +ttl.")
    return result | ({"dry_run": True} if args.dry_run else {}), "\n".join(lines)


def _namespaces_of(store: StorageBackend, model: str) -> set[bytes]:
    models = store.models()

    def matches(namespace: bytes) -> bool:
        is_its_start = len(model) >= SHOWN_DIGITS and namespace.hex().startswith(model.lower())
        return is_its_start or model.rstrip("/") in (name.rstrip("/") for name in models[namespace])

    if found := set(filter(matches, models)):
        return found
    known = sorted({name for one, names in models.items() for name in names or [one.hex()[:SHOWN_DIGITS]]})
    raise ValueError(f"no model here is called {model!r}. There are: {', '.join(map(printable, known)) or 'none'}")
