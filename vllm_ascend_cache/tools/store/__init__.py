"""`vllm-ascend-cache store`: inspects, verifies or erases a disk tier or a shared store. Safe while engines run."""

import argparse
import re
from functools import partial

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
        action.add_argument("--json", action="store_true", help="print one JSON object instead of the text")
        if name == "clear":
            purpose = "disk tiers, shared stores and processor directories (default: all that the environment names)"
            action.add_argument("places", nargs="*", metavar="DIR|URL", type=_not_empty, help=purpose)
            _add_selection(action)
        else:
            purpose = "a disk tier or a store (default: VLLM_ASCEND_CACHE_DISK_DIR or VLLM_ASCEND_CACHE_STORE_URL)"
            action.add_argument("place", nargs="?", metavar="DIR|URL", help=purpose)


def _add_selection(clear: argparse.ArgumentParser) -> None:
    add_repeatable = partial(clear.add_argument, action="append", type=_not_empty)
    add_repeatable("--salt", metavar="S", help="only entries with this cache_salt; can be repeated")
    add_repeatable("--model", metavar="M", help="only this model or namespace; can be repeated")
    clear.add_argument(
        "--older-than", metavar="AGE", type=_seconds, help="only entries not used for this long, such as 90m, 12h or 7d"
    )
    clear.add_argument("--stale", action="store_true", help="only entries made obsolete by a reset or an erasure")
    clear.add_argument("--untagged", action="store_true", help="only entries with no tenant tag")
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
