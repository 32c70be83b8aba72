import random
from itertools import pairwise

import pytest

from vllm_ascend_cache.agent_prompts import stays_in_place, with_notes_placed, without_billing_tag

TAG = "x-anthropic-billing-header: cch=1;"


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(" ", 1), strict=True)) for turn in turns]


def text(messages):
    def of(content):
        return content if isinstance(content, str) else "|".join(part.get("text", "image") for part in content)

    return [f"{message['role']} {of(message['content'])}" for message in messages]


def strict(question, role):
    return question is not stays_in_place


def part(words, kind="text"):
    return {"type": kind, "text": words}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"{TAG}\nRules", "Rules"),
        (f"Rules\n{TAG}", f"Rules\n{TAG}"),
        ([part(TAG), part("Rules")], [part("Rules")]),
        ([part(f"{TAG}\r\nRules", "input_text")], [part("Rules", "input_text")]),
        (None, None),
    ],
)
def test_the_tag_goes_only_from_the_start_of_a_system_text(content, expected):
    assert without_billing_tag({"role": "system", "content": content})["content"] == expected
    assert without_billing_tag({"role": "user", "content": content})["content"] == content


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (["system a", "system b", "user c"], ["system a", "system b", "user c"]),
        (["user a", "system b", "developer c"], ["user a\n\nb\n\nc"]),
        (["system a", "system b", "user c", "developer d"], ["system a\n\nb", "user c\n\nd"]),
        (["user a", "system b", "user c"], ["user a\n\nb", "user c"]),
        (["user a", "assistant b", "system c", "user d"], ["user a", "assistant b", "user c\n\nd"]),
        (["user a", "assistant b", "system c", "tool d"], ["user a", "assistant b", "tool d", "user c"]),
        (["user a", "tool b", "system c", "assistant d"], ["user a", "tool b", "user c", "assistant d"]),
    ],
)
def test_a_forbidden_note_joins_the_users_turn_and_any_other_stays(turns, expected):
    messages = chat(*turns)
    assert text(with_notes_placed(messages, strict)) == expected
    assert with_notes_placed(messages, lambda question, role: True) == messages == chat(*turns)


def test_where_roles_must_alternate_a_note_joins_the_result_before_it():
    def render(messages):
        roles = [one["role"] for one in messages if one["role"] != "tool" and "tool_calls" not in one]
        assert all(role == ("user", "assistant")[index % 2] for index, role in enumerate(roles))
        return str(messages)

    placed = with_notes_placed(chat("user a", "tool b", "system c"), lambda question, role: question(role, render))
    assert text(placed) == ["user a", "tool b\n\nc"]


def test_a_note_leaves_an_image_in_its_place():
    messages = [{"role": "user", "content": [part("a"), {"type": "image_url"}]}, *chat("system b")]
    assert text(with_notes_placed(messages, strict)) == ["user a|image|b"]


@pytest.mark.parametrize("seed", range(20))
def test_each_request_of_a_conversation_starts_with_the_one_before(seed):
    rng, turns, requests = random.Random(seed), ["system rules", "user go"], []
    for number in range(8):
        turns += [f"{role} {number}" for role in rng.choices(["user", "tool", "system", "developer"], k=3)]
        requests.append(text(with_notes_placed(chat(*turns), strict)))
        turns.append("assistant ok")
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(requests))


@pytest.mark.parametrize(
    ("render", "expected"),
    [
        (lambda messages: str(messages), True),
        (lambda messages: messages[99], False),
        (lambda messages: str([one for one in messages[1:] if one["role"] != "system"]), False),
        (lambda messages: str(sorted(messages, key=lambda one: one["role"] != "system")), False),
    ],
    ids=["keeps", "refuses", "drops", "moves"],
)
def test_a_template_forbids_a_note_that_it_does_not_keep_in_place(render, expected):
    assert stays_in_place("system", render) == expected
