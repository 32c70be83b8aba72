"""Which entries `store clear` removes."""

import argparse
import time
from collections import Counter
from collections.abc import Mapping

from vllm_ascend_cache.storage.base import Entry, StorageBackend
from vllm_ascend_cache.storage.erasing import Staleness
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import tenant_of
from vllm_ascend_cache.tools.passwords import without_passwords
from vllm_ascend_cache.tools.store.stats import SHOWN_DIGITS, printable, scan


class Selection:
    """An entry must meet every option that was given."""

    def __init__(self, args: argparse.Namespace, models: Mapping[bytes, list[str]]) -> None:
        """`models` are those of all the places."""
        self._args = args
        self.tenants = set(map(tenant_of, args.salt or ()))
        self.namespaces = {namespace for name in args.model or () for namespace in _namespaces_of(name, models)}
        self._used_before = None if args.older_than is None else time.time() - args.older_than
        # Any other clearing only frees room, and an engine that still has a block may write it again.
        self.is_erasure = self._used_before is None and not args.stale and not args.untagged
        self.is_everything = self.is_erasure and not self.tenants and not self.namespaces

    def sweep(self, store: StorageBackend, announced: Erasures | None) -> Counter[str]:
        counts = Counter[str]()
        if self.is_everything:
            counts["entries"], counts["bytes"] = store.usage() if self._args.dry_run else store.clear()
            return counts
        # After the announcement, engines write new entries for the same salt or model. Those stay.
        staleness = Staleness(store, announced) if self._args.stale or announced else None
        for entries in scan(store, with_times=self._used_before is not None):
            matching = (entry for entry in entries if self._matches(entry, counts))
            chosen = list(matching if staleness is None else filter(staleness.is_stale, matching))
            if not self._args.dry_run:
                store.remove([entry.name for entry in chosen])
            counts.update(entries=len(chosen), bytes=sum(entry.num_bytes for entry in chosen))
        return counts

    def _matches(self, entry: Entry, counts: Counter[str]) -> bool:
        tag = entry.header and entry.header.tag
        if self.tenants and not (tag and tag.tenant in self.tenants):
            counts["unattributed"] += not tag
            return False
        if self.namespaces and not (entry.header and entry.header.identity.namespace in self.namespaces):
            return False
        if self._used_before is not None:
            counts["age_unknown"] += entry.last_used is None
            if entry.last_used is None or entry.last_used >= self._used_before:
                return False
        return not (self._args.untagged and tag)


def _namespaces_of(model: str, models: Mapping[bytes, list[str]]) -> set[bytes]:
    def matches(namespace: bytes) -> bool:
        is_its_start = len(model) >= SHOWN_DIGITS and namespace.hex().startswith(model.lower())
        return is_its_start or model.rstrip("/") in (name.rstrip("/") for name in models[namespace])

    if found := set(filter(matches, models)):
        return found
    shown = without_passwords(model, [model])
    known = sorted({name for one, names in models.items() for name in names or [one.hex()[:SHOWN_DIGITS]]})
    raise ValueError(f"no model here is called {shown!r}. There are: {', '.join(map(printable, known)) or 'none'}")
