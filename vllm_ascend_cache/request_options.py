"""A request's cache options: `cache_priority`, `cache_ttl`, `cache_store` and `cache_from`, and its `cache_salt`."""

import difflib
import re
import reprlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from cachetools import TTLCache

MAX_PRIORITY = 100
SALT, STORE = "cache_salt", "cache_store"
# Those that travel in `extra_args`. vLLM has a field of its own for the salt.
OPTIONS = ("cache_priority", "cache_ttl", STORE, "cache_from")
# Objects that may hold any option. `extra_body` is the OpenAI client's argument, which people also send as it is.
OUR_OBJECTS = ("vllm_xargs", "extra_args", "extra_kwargs", "extra_body", "sampling_params")
# How many such objects may be within each other.
DEEPEST = 3
DEVICE = "device"
# The nearest first.
CACHES = (DEVICE, "host", "disk", "store")
# vLLM cannot send a larger integer to its engine.
_LONGEST_TTL = 2**63 - 1
_MOST_WARNINGS_A_MINUTE = 10


class RequestOptions(NamedTuple):
    priority: int = 0
    # The seconds for which its blocks keep that priority.
    ttl: float = inf
    # Whether its new blocks and media may be kept.
    stores: bool = True
    # The nearest cache that it may hit. A request that names one is told where it hit.
    nearest: str | None = None

    @property
    def has_priority(self) -> bool:
        return bool(self.priority and self.ttl)

    def skips(self, cache: str) -> bool:
        return self.nearest is not None and CACHES.index(cache) < CACHES.index(self.nearest)

    def limited_to(self, max_priority: int, max_ttl: float) -> "RequestOptions":
        return self._replace(priority=min(self.priority, max_priority), ttl=min(self.ttl, max_ttl))


class Given(NamedTuple):
    """What a client has given, wherever it gave it. The values have been checked."""

    salt: str | None = None
    options: Mapping[str, object] = MappingProxyType({})

    @property
    def stores(self) -> bool:
        return self.options.get(STORE) != 0

    def over(self, other: "Given") -> "Given":
        """These values win, except that `cache_store: 0` wins from either side."""
        private = {} if other.stores else {STORE: 0}
        return Given(self.salt or other.salt, {**other.options, **self.options, **private})


# That of the HTTP request, the line of a batch or the call of `LLM` that this task or thread is working for.
current: ContextVar[Given] = ContextVar("ascend_cache_options", default=Given())  # noqa: B039


@contextmanager
def applying(given: Given) -> Iterator[None]:
    token = current.set(current.get().over(given))
    try:
        yield
    finally:
        current.reset(token)


class _HasParams(Protocol):
    """vLLM has a class of request for each process, and each has one of these two."""

    @property
    def sampling_params(self) -> Any: ...

    @property
    def pooling_params(self) -> Any: ...


def may_hold_options(name: str) -> bool:
    """In an object that is not ours, only the two options that guard a prompt are taken to be meant for us."""
    return name in OUR_OBJECTS or bool(re.search(r"(args?|params|options)$", name, re.IGNORECASE))


def parse(extra_args: Mapping[str, object] | None) -> RequestOptions:
    """Raises ValueError, naming the option, for a bad value."""
    options = extra_args or {}
    priority = _number(options, "cache_priority", MAX_PRIORITY, f"a whole number from 0 to {MAX_PRIORITY}", whole=True)
    ttl = _number(options, "cache_ttl", _LONGEST_TTL, "a number of seconds, 0 or more")
    stores, nearest = options.get("cache_store"), options.get("cache_from")
    if stores not in (None, 0, 1):
        raise ValueError(f"cache_store must be 0 or 1, not {reprlib.repr(stores)}.")
    if nearest is not None and (not isinstance(nearest, str) or nearest not in CACHES):
        raise ValueError(f"cache_from must be one of {', '.join(CACHES)}, not {reprlib.repr(nearest)}.")
    return RequestOptions(int(priority or 0), inf if ttl is None else ttl, stores != 0, nearest)


def of(extra_args: object) -> RequestOptions:
    """For options that the front end checks. If a bad value gets past it, nothing of the request is kept."""
    try:
        return parse(extra_args) if isinstance(extra_args, Mapping) else RequestOptions()
    except ValueError:
        return RequestOptions(stores=False)


def of_request(request: _HasParams) -> RequestOptions:
    if request.sampling_params is not None:
        return of(request.sampling_params.extra_args)
    return of(request.pooling_params and request.pooling_params.extra_kwargs)


class Misspellings:
    """Finds the names in `vllm_xargs` that look like ours and are not. Another plugin may read them."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._reported: TTLCache[str, None] = TTLCache(_MOST_WARNINGS_A_MINUTE, 60, clock)
        self._lock = threading.Lock()

    def to_report(self, extra_args: Mapping[str, object] | None) -> list[str]:
        """A message for each such name, but at most once a minute for one name, and ten a minute for all."""
        messages = []
        for name in extra_args or ():
            if name not in OPTIONS and name[:5].lower() == "cache" and self._is_due(shown := reprlib.repr(name)):
                messages.append(f"{shown} in vllm_xargs is not a cache option, and has no effect. {_hint(name[:40])}")
        return messages

    def _is_due(self, name: str) -> bool:
        with self._lock:
            if name in self._reported or len(self._reported) == _MOST_WARNINGS_A_MINUTE:
                return False
            self._reported[name] = None
            return True


def _hint(name: str) -> str:
    (closest,) = difflib.get_close_matches(name.lower(), OPTIONS, n=1, cutoff=0)
    return f"Did you mean {closest}?"


def _number(options: Mapping[str, object], name: str, most: int, allowed: str, whole: bool = False) -> float | None:
    value = options.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most or (whole and value % 1):
        raise ValueError(f"{name} must be {allowed}, not {reprlib.repr(value)}.")
    return float(value)
