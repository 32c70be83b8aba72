from math import inf, nan

import pytest

from vllm_ascend_cache.request_options import Misspellings, parse


@pytest.mark.parametrize(
    ("extra_args", "expected"),
    [
        (None, (0, inf)),
        ({"another_plugins_option": "x"}, (0, inf)),
        ({"cache_priority": None, "cache_ttl": None}, (0, inf)),
        ({"cache_priority": 100}, (100, inf)),
        ({"cache_priority": 7.0, "cache_ttl": 0.5}, (7, 0.5)),
        ({"cache_ttl": 0}, (0, 0)),
    ],
)
def test_good_values_are_read(extra_args, expected):
    assert parse(extra_args)[:2] == expected


@pytest.mark.parametrize("value", [-1, nan, inf, 10**400, True, "5", "", [5], {}, "x" * 10_000], ids=type)
@pytest.mark.parametrize("name", ["cache_priority", "cache_ttl"])
def test_a_bad_value_is_refused_briefly_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be .{{10,100}}$"):
        parse({name: value})


@pytest.mark.parametrize("value", [101, 0.5])
def test_a_priority_is_a_whole_number_up_to_100(value):
    with pytest.raises(ValueError, match="whole number from 0 to 100"):
        parse({"cache_priority": value})


def test_the_operators_limits_only_lower():
    assert parse({"cache_priority": 90}).limited_to(50, 60)[:2] == (50, 60)
    assert parse({"cache_priority": 10, "cache_ttl": 5}).limited_to(50, 60)[:2] == (10, 5)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("cache_priorty", "cache_priority"),
        ("Cache-Priority", "cache_priority"),
        ("cache_tll", "cache_ttl"),
    ],
)
def test_a_misspelled_name_gets_a_suggestion(name, meant):
    (message,) = Misspellings().to_report({name: 1, "cache_ttl": 1, "cache_priority": 1, "another_plugins_option": 1})
    assert message.startswith(f"{name!r} in vllm_xargs")
    assert f"Did you mean {meant}?" in message


def test_warnings_are_brief_and_come_at_a_limited_rate():
    now = 0
    misspellings = Misspellings(lambda: now)
    assert [len(misspellings.to_report({"cache_x": 1})) for _ in range(3)] == [1, 0, 0]
    flood = misspellings.to_report({f"cache_{'x' * 10_000}\n{number}": 1 for number in range(100)})
    assert len(flood) == 9
    assert all(len(message) < 200 and "\n" not in message for message in flood)
    now = 61
    assert len(misspellings.to_report({"cache_x": 1})) == 1
