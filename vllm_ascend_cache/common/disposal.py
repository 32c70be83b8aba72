"""Frees large tables without holding up the thread that is done with them."""

import threading
from collections.abc import MutableMapping
from typing import Any

# Freeing this many items takes a few milliseconds.
_MOST_AT_ONCE = 50_000


def dispose(*tables: MutableMapping[Any, Any]) -> None:
    """Nobody may use them afterwards. Python frees a dictionary in one call, during which no other thread runs."""
    if sum(map(len, tables)) > _MOST_AT_ONCE:
        threading.Thread(target=_empty, args=tables, name="disposal", daemon=True).start()


def _empty(*tables: MutableMapping[Any, Any]) -> None:
    for table in tables:
        while table:
            table.popitem()
