"""Where an option may stand, which of two wins, and what is refused."""

import pytest

from vllm_ascend_cache.adapters.front_end import reading
from vllm_ascend_cache.upstream_fixes.requests.refusal import Refusal

PRIVATE = {"cache_store": 0}


def read(body=None, headers=(), fields=()):
    raw = [(name.lower().encode(), text if isinstance(text, bytes) else text.encode()) for name, text in headers]
    given = reading.from_http(raw, fields, body)
    return given.salt, dict(given.options)


PLACES = {
    "top level": lambda options: options,
    "vllm_xargs": lambda options: {"vllm_xargs": options},
    "misspelled vllm_xargs": lambda options: {"vllm_xarg": options},
    "extra_body": lambda options: {"extra_body": {"vllm_xargs": options}},
    "sampling_params": lambda options: {"sampling_params": {"extra_args": options}},
    "chat_template_kwargs": lambda options: {"chat_template_kwargs": options},
    "kv_transfer_params": lambda options: {"kv_transfer_params": options},
}


@pytest.mark.parametrize("place", PLACES)
def test_the_salt_and_cache_store_are_found_wherever_options_go(place):
    assert read(PLACES[place]({"cache_salt": "a", "cache_store": False})) == ("a", PRIVATE)


NEAR_MISSES = {
    "cache_store": "cache_stor cache_stores cache_stored cach_stor cahce_store cache_sotre cacheStore CACHE_STORE "
    "cache-store cache.store cachestore store_cache cache_storage no_cache_store X-Cache-Store _cache_store",
    "cache_salt": "cache_slat cache_sal cache_salts cached_salt cacheSalt cache-salt cachesalt salt_cache "
    "cache__salt kv_cache_salt prompt_cache_salt cache_salted",
}


@pytest.mark.parametrize(("meant", "name"), [(one, name) for one in NEAR_MISSES for name in NEAR_MISSES[one].split()])
def test_a_near_miss_is_refused_with_both_names(meant, name):
    for where in *({"body": place({name: 0})} for place in PLACES.values()), {"fields": [(name, "0")]}:
        with pytest.raises(Refusal, match=f"'{name}' is not a cache option. Did you mean {meant}"):
            read(**where)


HARMLESS = "prompt_cache_key prompt_cache_retention cache_control cache_prompt cache store salt use_cache no_cache "
HARMLESS += "cache_size cache_state cache_stats cache_slot cache_restore cache_scope cache_start cached_tokens "
HARMLESS += "lmcache.store lmcache.skip_save lmcache_salt my_plugin_cache_store_size kv_cache_report_mode cache_prority"


@pytest.mark.parametrize("name", HARMLESS.split())
def test_other_names_are_left_alone(name):
    body = {name: "x", "vllm_xargs": {name: 0}}
    assert read(body, [(name, "x"), (f"X-{name}", b"\xff")], [(name, "x")]) == (None, {})


def test_a_clients_own_data_is_not_searched():
    data = {"cache_salt": "", "cache_stor": 0}
    body = dict(
        metadata=data, messages=[data], structured_outputs={"json": data}, kv_transfer_params={"cache_ttl": "5m"}
    )
    assert read(body | {"cache_salt": None, "cache_stor": None}) == (None, {})


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"cache_salt": ""}, "cache_salt"),
        ({"vllm_xargs": {"cache_salt": ""}}, "cache_salt"),
        ({"cache_salt": 0}, "cache_salt"),
        ({"cache_salt": "a", "vllm_xargs": {"cache_salt": "b"}}, "cache_salt is given twice"),
        ({"cache_store": "no"}, "cache_store"),
        ({"cache_store": [0]}, "cache_store"),
        ({"cache_priority": 101}, "cache_priority"),
        ({"vllm_xargs": "{cache_store: 0}"}, "vllm_xargs"),
        ({"vllm_xargs": [{"cache_store": 0}]}, "vllm_xargs"),
    ],
)
def test_a_bad_value_is_refused_by_name(body, named):
    with pytest.raises(Refusal, match=named):
        read(body)


def test_a_header_wins_over_the_body():
    body = {
        "cache_salt": "a",
        "vllm_xargs": {"cache_salt": "b", "cache_priority": 90, "cache_ttl": 9, "cache_from": "host"},
    }
    headers = [("X-Cache-Salt", "c"), ("X-Cache-Priority", "0"), ("X-Cache-TTL", "1.5")]
    assert read(body, headers) == ("c", {"cache_priority": 0, "cache_ttl": 1.5, "cache_from": "host"})


@pytest.mark.parametrize("zero", range(4))
def test_cache_store_0_wins_from_any_place(zero):
    first, second, top, inner = (int(place != zero) for place in range(4))
    headers = [("X-Cache-Store", str(first)), ("X-Cache-Store", str(second))]
    assert read({"cache_store": top, "vllm_xargs": {"cache_store": inner}}, headers) == (None, PRIVATE)


@pytest.mark.parametrize("salt", ["123", "0", "null", "租户", "é", "a, b", '"a"', "a%20b", "\u00a0a\u00a0"])
def test_a_salt_is_the_same_text_in_a_header_a_form_and_a_body(salt):
    twice = [("X-Cache-Salt", salt)] * 2
    assert read(headers=twice) == read(fields=[("cache_salt", salt)]) == read({"cache_salt": salt}) == (salt, {})


@pytest.mark.parametrize(
    ("header", "values"),
    [
        *((header, [text]) for header in reading.HEADERS for text in ("", " ", b"\xe9")),
        ("X-Cache-Salt", ["a", "b"]),
        ("X-Cache-Salt", ["a", ""]),
        ("X-Cache-Priority", ["1", "2"]),
        *(("X-Cache-Priority", [text]) for text in ("101", "-1", "1.5", "high", "true", "٣", "9" * 5000)),
        *(("X-Cache-TTL", [text]) for text in ("-1", "nan", "inf", "1e999", "5m", "1_0")),
        *(("X-Cache-Store", [text]) for text in ("2", "no-store", "null", "0, 1")),
        *((header, ["0"]) for header in ("x-cache-stor", "cache-salt", "x_cache_salt", "x-cache-slat")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_header_is_refused_by_name(header, values):
    with pytest.raises(Refusal, match=header):
        read({"cache_salt": "good"}, [(header, value) for value in values])


@pytest.mark.parametrize(
    "fields",
    [
        [("cache_salt", "7"), ("cache_store", "0")],
        [("vllm_xargs", '{"cache_salt": "7", "cache_store": 0}')],
        [("vllm_xargs[cache_salt]", "7"), ("vllm_xargs[cache_store]", "false")],
        [("cache_salt", "7"), ("cache_store", "False"), ("cache_store", "1"), ("timestamp_granularities[]", "word")],
    ],
)
def test_a_form_is_read_as_clients_write_it(fields):
    assert read(fields=fields) == ("7", PRIVATE)
