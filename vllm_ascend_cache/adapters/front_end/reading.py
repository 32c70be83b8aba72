"""The one reader of cache options: in headers, forms, JSON bodies, and `LLM`'s prompts and parameters."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from vllm_ascend_cache import request_options
from vllm_ascend_cache.adapters.front_end import near_misses
from vllm_ascend_cache.request_options import DEEPEST, OPTIONS, OUR_OBJECTS, SALT, STORE, Given
from vllm_ascend_cache.upstream import compat
from vllm_ascend_cache.upstream_fixes.requests.refusal import Refusal

XARGS = "vllm_xargs"
HEADERS = {
    "X-Cache-Salt": SALT,
    "X-Cache-Store": STORE,
    "X-Cache-Priority": "cache_priority",
    "X-Cache-TTL": "cache_ttl",
}
_SPELLED = {header.lower(): header for header in HEADERS}
_HEADER_OF = {option: header for header, option in HEADERS.items()}
_NOTHING = Given()

# An option's name, and its value.
Found = Iterator[tuple[str, object]]


def from_headers(headers: Iterable[tuple[bytes, bytes]]) -> Given:
    given = _NOTHING
    for raw_name, raw_value in headers:
        name = raw_name.decode("latin-1").lower()
        if (header := _SPELLED.get(name)) is None:
            if meant := near_misses.meant_by(name):
                hint = f"Did you mean {_HEADER_OF[meant]}, for {meant}?"
                raise Refusal(f"The header {name} is not a cache option. {hint}", parameter=meant)
            continue
        try:
            # A JSON body is UTF-8 too, so a salt has the same bytes in both.
            text = raw_value.decode().strip(" \t")
        except UnicodeDecodeError:
            raise Refusal.of(header, f"({HEADERS[header]}) must be UTF-8") from None
        try:
            given = _with(given, HEADERS[header], _typed(HEADERS[header], text), must_agree=True)
        except Refusal as refusal:
            raise Refusal(f"{header}: {refusal.args[0]}", parameter=header) from None
    return given


def from_objects(*objects: object, under: Given = _NOTHING) -> Given:
    """What bodies, prompts and `extra_args` give together. The options `under` which they arrive win over them."""
    return _gathered(chain.from_iterable(map(_in_object, objects)), under)


def from_http(headers: Iterable[tuple[bytes, bytes]], fields: Iterable[tuple[str, object]], *bodies: object) -> Given:
    """`fields` are those of a form and of the query, whose values are text."""
    given = _gathered(chain(_in_fields(fields), *map(_in_object, bodies)), from_headers(headers))
    if given.salt and not compat.is_before("0.30"):
        from vllm.entrypoints.generate.base.protocol import validate_cache_salt

        # vLLM's rules for a salt in a body then hold for one in a header, and on routes that have no such field.
        validate_cache_salt(given.salt)
    return given


def _gathered(found: Found, under: Given) -> Given:
    given = _NOTHING
    for name, value in found:
        if value is not None:
            given = _with(given, name, value, must_agree=name == SALT and under.salt is None)
    return under.over(given)


def _with(given: Given, name: str, value: object, must_agree: bool) -> Given:
    """A later value wins, unless it `must_agree` with the earlier one. `cache_store: 0` always wins."""
    if name == SALT:
        if not isinstance(value, str) or not value:
            raise Refusal.of(SALT, "must be a string that is not empty")
        new = Given(salt=value)
    else:
        try:
            request_options.parse({name: value})
        except ValueError as error:
            raise Refusal(str(error), parameter=XARGS) from None
        new = Given(options={name: int(value == 1) if name == STORE else value})
    earlier = given.salt if name == SALT else given.options.get(name)
    if must_agree and name != STORE and earlier not in (None, value):
        raise Refusal.of(name, "is given twice, with different values")
    return new.over(given)


def _in_object(fields: object, names: tuple[str, ...] = (SALT, *OPTIONS), depth: int = 0) -> Found:
    """The outer ones first, so that `vllm_xargs` wins over the top level."""
    if not isinstance(fields, Mapping):
        return
    inner = []
    for name, value in fields.items():
        if not isinstance(name, str) or value is None:
            continue
        if name in names:
            yield name, value
        elif meant := near_misses.meant_by(name):
            raise Refusal(f"{reprlib.repr(name)} is not a cache option. Did you mean {meant}?", parameter=meant)
        elif depth < DEEPEST and request_options.may_hold_options(name):
            inner.append((name, _decoded(name, value)))
    for name, value in inner:
        yield from _in_object(value, names if name in OUR_OBJECTS else (SALT, STORE), depth + 1)


def _decoded(name: str, value: object) -> object:
    """A form holds `vllm_xargs` as JSON text."""
    if name not in OUR_OBJECTS or not isinstance(value, str | list):
        return value
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        decoded = [value]
    if isinstance(decoded, list | str) and "cache" in str(value).lower():
        raise Refusal.of(name, "must be a JSON object to hold cache options such as cache_salt and cache_store")
    return decoded


def _in_fields(fields: Iterable[tuple[str, object]]) -> Found:
    for name, value in fields:
        # The OpenAI client writes an object into a form as `vllm_xargs[cache_store]`.
        *outer, last = re.findall(r"[^\[\].]+", name)[: DEEPEST + 1] or [name]
        if outer and near_misses.meant_by(name):
            outer, last = [], name
        nested = {last: _typed(last, value) if isinstance(value, str) else value}
        for one in reversed(outer):
            nested = {one: nested}
        yield from _in_object(nested)


def _typed(name: str, text: str) -> object:
    """Text that is no number stays text, which the option's own check then refuses."""
    if name == STORE and text.lower() in ("false", "true"):
        return text.lower() == "true"
    if name in OPTIONS and re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]+)?([eE][-+]?[0-9]+)?", text):
        return int(text) if text.isdigit() else float(text)
    return text
