"""A request's `cache_priority` and `cache_ttl`."""

import reprlib
from collections.abc import Mapping
from typing import NamedTuple

from vllm_ascend_cache.eviction import MAX_PRIORITY

# vLLM cannot send a larger integer to its engine.
_LONGEST_TTL = 2**63 - 1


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


def _number(options: Mapping[str, object], name: str, most: int, allowed: str, whole: bool = False) -> float | None:
    value = options.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most or (whole and value % 1):
        raise ValueError(f"{name} must be {allowed}, not {reprlib.repr(value)}.")
    return float(value)
