"""A request's `cache_priority` and `cache_ttl`."""

import difflib
import reprlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cachetools import TTLCache

from vllm_ascend_cache.eviction import MAX_PRIORITY

# vLLM cannot send a larger integer to its engine.
_LONGEST_TTL = 2**63 - 1
_OPTIONS = ("cache_priority", "cache_ttl", "cache_store", "cache_from")
_MOST_WARNINGS_A_MINUTE = 10


class RequestPriority(NamedTuple):
    priority: int
    ttl: float

    def limited_to(self, max_priority: int, max_ttl: float) -> "RequestPriority":
        return RequestPriority(min(self.priority, max_priority), min(self.ttl, max_ttl))


def parse(extra_args: Mapping[str, object] | None) -> RequestPriority:
    """What a request asks for: by default no priority, and no end to it. Raises ValueError for a bad value."""
    options = extra_args or {}
    priority = _number(options, "cache_priority", MAX_PRIORITY, f"a whole number from 0 to {MAX_PRIORITY}", whole=True)
    ttl = _number(options, "cache_ttl", _LONGEST_TTL, "a number of seconds, 0 or more")
    return RequestPriority(int(priority or 0), float("inf") if ttl is None else ttl)


class Misspellings:
    """Finds the names in `vllm_xargs` that look like ours and are not. Another plugin may read them."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._reported: TTLCache[str, None] = TTLCache(_MOST_WARNINGS_A_MINUTE, 60, clock)
        self._lock = threading.Lock()

    def to_report(self, extra_args: Mapping[str, object] | None) -> list[str]:
        """A message for each such name, but at most once a minute for one name, and ten a minute for all."""
        messages = []
        for name in extra_args or ():
            if name not in _OPTIONS and name[:5].lower() == "cache" and self._is_due(shown := reprlib.repr(name)):
                messages.append(f"{shown} in vllm_xargs is not a cache option, and has no effect. {_hint(name[:40])}")
        return messages

    def _is_due(self, name: str) -> bool:
        with self._lock:
            if name in self._reported or len(self._reported) == _MOST_WARNINGS_A_MINUTE:
                return False
            self._reported[name] = None
            return True


def _hint(name: str) -> str:
    if name == "cache_salt":
        return "Did you mean the request's own field cache_salt? It belongs beside vllm_xargs, not in it."
    (closest,) = difflib.get_close_matches(name.lower(), _OPTIONS, n=1, cutoff=0)
    return f"Did you mean {closest}?"


def _number(options: Mapping[str, object], name: str, most: int, allowed: str, whole: bool = False) -> float | None:
    value = options.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most or (whole and value % 1):
        raise ValueError(f"{name} must be {allowed}, not {reprlib.repr(value)}.")
    return float(value)
