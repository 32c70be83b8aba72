"""`store clear`: chooses entries, tells the engines where that is an erasure, removes the bytes, and reports."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce

from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.tools.store.clearing import Clearing
from vllm_ascend_cache.tools.store.places import Place
from vllm_ascend_cache.tools.store.selection import Selection
from vllm_ascend_cache.tools.store.stats import printable


def run(places: Sequence[Place], args: argparse.Namespace) -> tuple[dict[str, object], str]:
    """A place that fails does not stop the others. The result's `errors` then says why."""
    if args.salt and (args.model or args.untagged):
        reason = "a salt is erased for every model" if args.model else "an untagged entry has no known salt"
        raise ValueError(f"--salt cannot be given with {'--model' if args.model else '--untagged'}: {reason}")
    everywhere = [Clearing(place) for place in places]
    clearings = [one for one in everywhere if not (one.place.absence and one.place.may_be_absent)] or everywhere

    def in_each(step: Callable[[Clearing], None]) -> None:
        for clearing in (one for one in clearings if not one.error):
            try:
                step(clearing)
            except OSError as error:
                clearing.error = str(error)

    in_each(lambda one: one.look(needs_models=not args.salt))
    if all(one.error for one in clearings):
        raise OSError("; ".join(str(one.error) for one in clearings))
    models: dict[bytes, list[str]] = {}
    for namespace, names in (pair for one in clearings for pair in one.models.items()):
        models.setdefault(namespace, []).extend(names)
    selection = Selection(args, models)
    if selection.is_erasure and not args.dry_run:
        unix_ms = reduce(Erasures.merged_with, (one.earlier for one in clearings)).time_after(time.time())
        in_each(lambda one: one.announce(selection, unix_ms))
    in_each(lambda one: one.sweep(selection))
    in_each(lambda one: one.confirm(selection))
    return _report(everywhere, selection, args)


def _report(
    clearings: Sequence[Clearing], selection: Selection, args: argparse.Namespace
) -> tuple[dict[str, object], str]:
    counts = sum((one.counts for one in clearings), Counter[str]())
    result: dict[str, object] = {"entries": counts["entries"], "bytes": counts["bytes"]}
    if len(args.places) != 1:
        result["places"] = [
            {"place": one.place.name, "entries": one.counts["entries"], "bytes": one.counts["bytes"]}
            for one in clearings
        ]
    lines = [f"{'Would remove' if args.dry_run else 'Removed'} {_amount(counts)}."]
    for one in clearings:
        outcome = "FAILED" if one.error else "not in use" if one.place.absence else _amount(one.counts)
        lines.append(f"  {printable(one.place.name)}: {outcome}")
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
    if not (selection.is_erasure or args.stale):
        lines.append(
            "This is not an erasure: running engines still hit their own copies, and can write them again. "
            f"To erase, leave out {'--untagged' if args.older_than is None else '--older-than'}."
        )
        if args.json:
            print(lines[-1], file=sys.stderr)
    if errors := {one.place.name: one.error for one in clearings if one.error}:
        result["errors"] = errors
    return result | ({"dry_run": True} if args.dry_run else {}), "\n".join(lines)


def _amount(counts: Counter[str]) -> str:
    return f"{counts['entries']:,} entries, {gib(counts['bytes'])}"
