"""A request's `cache_store` and `cache_from`."""

import reprlib
from collections.abc import Mapping
from typing import NamedTuple

DEVICE = "device"
# The nearest first.
CACHES = (DEVICE, "host", "disk", "store")


class CacheUse(NamedTuple):
    # Whether its new blocks and media may be kept.
    stores: bool = True
    # The nearest cache that it may hit. A request that names one is told where it hit.
    nearest: str | None = None

    def skips(self, cache: str) -> bool:
        return self.nearest is not None and CACHES.index(cache) < CACHES.index(self.nearest)


def parse(extra_args: Mapping[str, object] | None) -> CacheUse:
    """Raises ValueError for a bad value."""
    stores, nearest = ((extra_args or {}).get(name) for name in ("cache_store", "cache_from"))
    if stores not in (None, 0, 1):
        raise ValueError(f"cache_store must be 0 or 1, not {reprlib.repr(stores)}.")
    if nearest is not None and (not isinstance(nearest, str) or nearest not in CACHES):
        raise ValueError(f"cache_from must be one of {', '.join(CACHES)}, not {reprlib.repr(nearest)}.")
    return CacheUse(stores != 0, nearest)


def of(extra_args: object) -> CacheUse:
    """For options that are checked elsewhere. With a bad value, nothing is kept."""
    try:
        return parse(extra_args) if isinstance(extra_args, Mapping) else CacheUse()
    except ValueError:
        return CacheUse(stores=False)
