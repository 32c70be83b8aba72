"""Against a server whose tokens are the bytes of a simple template."""

import json
import random

import pytest

from tests.ut.tools.mock_server import refusal
from vllm_ascend_cache.tools.main import main

TOOLS = [{"function": {"name": name, "description": f"{name} " * 30}} for name in ("read", "write", "find")]


def words(seed, count=60):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(9999), k=count))


def rendered(body):
    tools = json.dumps(body["chat_template_kwargs"].get("tools", []))
    return tools + "".join(f"<{one['role']}>{one.get('reasoning', '')}{one['content']}" for one in body["messages"])


def tokenizing(body):
    if "tokens" in body:
        return 200, {"prompt": bytes(body["tokens"]).decode(errors="replace")}
    text = body["prompt"] if "prompt" in body else rendered(body)
    return refusal(400, "too long") if text == "refused" else (200, {"tokens": list(text.encode())})


def conversation(name, num_turns=4, system=lambda turn: words("rules"), change=lambda body, turn: None, **fields):
    bodies = []
    for turn in range(num_turns):
        messages = [{"role": "system", "content": system(turn)}, {"role": "user", "content": words(name)}]
        for earlier in range(turn):
            messages.append({"role": "assistant", "content": words(f"{name} answer {earlier}", 20)})
            messages.append({"role": "user", "content": words(f"{name} question {earlier}")})
        bodies.append({"messages": messages, **fields})
        change(bodies[-1], turn)
    return bodies


def interleaved(*conversations):
    return [body for bodies in zip(*conversations, strict=True) for body in bodies]


@pytest.fixture
def explain(server, tmp_path, capsys):
    server.answer = tokenizing

    def run(bodies, *flags, as_json=True):
        (path := tmp_path / "log.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))
        status = main(["explain", str(path), "--url", server.url, *flags, *["--json"] * as_json])
        out, err = capsys.readouterr()
        return status, json.loads(out) if as_json and out else out, err

    return run


def test_conversations_that_only_grow_lose_nothing_and_nothing_is_generated(explain, server):
    status, report, _ = explain(interleaved(conversation("a"), conversation("b")))
    assert (status, report["requests"], report["causes"]) == (0, 8, [])
    assert report["reusable_tokens"] > report["prompt_tokens"] / 2
    assert set(server.paths) == {"/tokenize"}
    assert all(body["cache_store"] == 0 for body in server.bodies)


def test_a_change_has_its_position_its_text_and_its_cost(explain):
    start, rest = words(1), words(2, 200)
    (cause,) = explain([{"prompt": f"{start} at {time} {rest}"} for time in ("10:15", "10:9")])[1]["causes"]
    example, position = cause["example"], len(start) + len(" at 10:")
    assert (example["line"], example["predecessor_line"], example["position"]) == (2, 1, position)
    assert example["text_before"].endswith(" at 10:")
    assert (example["predecessor_text"][:3], example["text"][:2]) == ("15 ", "9 ")
    assert cause["lost_tokens"] == example["lost_tokens"] == len(rest) + 1


def test_equal_causes_are_grouped_and_the_dearest_comes_first(explain):
    def timed(name):
        return conversation(name, system=lambda turn: f"Now: 2026-12-{turn + 8} {ord(name) * 7}:00. {words('timed')}")

    def reorder(body, turn):
        body["tools"] = TOOLS[turn % 3 :] + TOOLS[: turn % 3]

    def strip(body, turn):
        if turn:
            body["messages"][-2]["reasoning"] = words(turn)

    def trim(body, turn):
        del body["messages"][2 : 2 * max(1, turn - 1)]

    changed = [conversation("d", system=lambda turn: words("tools"), change=reorder)]
    changed += conversation("e", change=strip), conversation("f", change=trim)
    report = explain(interleaved(timed("a"), timed("b"), timed("c"), *changed, conversation("g")))[1]
    assert {cause["cause"]: cause["requests"] for cause in report["causes"]} == {
        "The system prompt changes after 'Now:'": 11,
        "The tools, or their fields, are reordered": 3,
        "Reasoning is stripped from an earlier answer, or changes": 2,
        "Earlier messages are removed": 1,
    }
    costs = [cause["lost_tokens"] for cause in report["causes"]]
    assert (costs, report["lost_tokens"]) == (sorted(costs, reverse=True), sum(costs))
    reordered = next(cause["example"] for cause in report["causes"] if "tools" in cause["cause"])
    assert reordered["line"] - reordered["predecessor_line"] == 7


@pytest.mark.parametrize(
    "first",
    [
        {"cache_salt": "a"},
        {"vllm_xargs": {"cache_salt": "a"}},
        {"model": "adapter"},
        {"cache_store": 0},
        {"extra_body": {"cache_salt": "a"}},
        {"extra_body": {"cache_store": 0}},
        {"cache_salt": "a", "vllm_xargs": {"cache_salt": None}},
    ],
    ids=str,
)
def test_nothing_is_compared_across_salts_or_with_a_private_request(explain, first):
    bodies = [{"prompt": f"1 {words(1)}"} | first, {"prompt": f"2 {words(1)}"}]
    assert explain(bodies)[1]["causes"] == []
    assert explain([*bodies, {"prompt": f"3 {words(1)}"}])[1]["causes"][0]["example"]["predecessor_line"] == 2


def test_a_prompts_control_characters_are_shown_and_do_not_act(explain):
    bodies = [{"prompt": f"\x1b[2J\x9b\r\u202e {number}\x07\n {words(1)}"} for number in range(2)]
    text = explain(bodies, as_json=False)[1]
    assert r"\x1b[2J\x9b\r\u202e" in text
    assert text.replace("\n", "").isprintable()


def test_bad_lines_and_what_is_left_out_are_named(explain):
    status, report, err = explain([{"prompt": "refused"}, {"a": 1}, {"input": "a", "previous_response_id": "r"}])
    assert (status, report["requests"], [one["line"] for one in report["failures"]]) == (1, 1, [1, 2])
    assert "line 1: HTTP 400: too long" in err
    assert "`previous_response_id` changes a prompt" in err
    assert explain([])[0] == explain([{"a": 1}, {"input": "a", "\ud800": 1}])[0] == 2


def test_it_needs_a_source_of_tokens(capsys):
    assert main(["explain", "log.jsonl"]) == 2
    assert "--url or --model" in capsys.readouterr().err
