"""A tool conversation of six turns through the real `openai` and `anthropic` clients, streamed."""

import json
from itertools import pairwise

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from rigs import harness
from rigs.commands import run_in_process
from rigs.waiting import wait_until
from tests.e2e.agents.support import BODIES, OPTIONS, PATHS, TEMPLATES
from tests.e2e.upstream_fixes.support import STOCK

BLOCK = 128


def serving(model, directory, env=(), **options):
    options = OPTIONS | dict(chat_template=TEMPLATES["strict"], enable_prefix_caching=True) | options
    return harness.server(model, directory, harness.FORK | dict(env), **options)


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    with serving(chat_model, tmp_path_factory.mktemp("agents"), enable_prompt_tokens_details=True) as running:
        yield running


def client_of(package, kind, server, path=""):
    return kind(
        base_url=f"{server.client.base_url}".rstrip("/") + path,
        api_key="none",
        http_client=package.DefaultHttpxClient(trust_env=False),
    )


def through_chat(server, body):
    """Returns the prompt's tokens, and those that hit."""
    client = client_of(openai, openai.OpenAI, server, "/v1")
    options = dict(model=server.model, stream=True, stream_options={"include_usage": True})
    usage = list(client.chat.completions.create(**body, **options))[-1].usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0


def through_responses(server, body):
    client = client_of(openai, openai.OpenAI, server, "/v1")
    usage = list(client.responses.create(**body, model=server.model, stream=True))[-1].response.usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def through_messages(server, body):
    with client_of(anthropic, anthropic.Anthropic, server).messages.stream(**body, model=server.model) as stream:
        usage = stream.get_final_message().usage
    num_written = usage.cache_creation_input_tokens or 0
    return usage.input_tokens + num_written + usage.cache_read_input_tokens, usage.cache_read_input_tokens


CLIENTS = {"chat": through_chat, "messages": through_messages, "responses": through_responses}


def total(server, name):
    samples = (sample for family in text_string_to_metric_families(server.metrics()) for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == f"vllm:{name}_total")


@pytest.mark.parametrize("api", CLIENTS)
def test_each_turn_hits_within_a_block_of_the_one_before(server, api):
    turns = [CLIENTS[api](server, BODIES[api](f"Rules of {api}. " * 8, turn)) for turn in range(6)]
    assert [num_hit for _, num_hit in turns[1:]] == [length // BLOCK * BLOCK for (length, _), _ in pairwise(turns)]
    assert turns[-1][1] >= 6 * BLOCK
    names = "prompt_tokens_missed", "prompt_tokens_cached"
    wait_until(lambda: sum(total(server, name) for name in names) == total(server, "prompt_tokens") > 0)


@pytest.mark.parametrize("api", CLIENTS)
def test_a_body_that_was_warmed_hits_on_its_route(server, api, tmp_path, capsys):
    body = BODIES[api](f"Warm rules of {api}. " * 20, 1)
    (log := tmp_path / "log.json").write_text(json.dumps([body, body]))
    assert run_in_process("warm", log, "--url", server.client.base_url, "--concurrency=1", "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    length, num_hit = CLIENTS[api](server, body)
    assert num_hit == (length - 1) // BLOCK * BLOCK >= 4 * BLOCK
    assert summary["prompt_tokens"] == 2 * length
    assert summary["cached_tokens"] >= num_hit


def test_explain_finds_the_same_with_the_server_and_with_the_model(server, chat_model, tmp_path, capsys):
    AutoTokenizer.from_pretrained(chat_model, chat_template=TEMPLATES["strict"]).save_pretrained(tmp_path)
    bodies = [BODIES["messages"](f"It is 10:{turn}0. " + "Rules. " * 30, turn) for turn in range(4)]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    before, reports = total(server, "prompt_tokens"), []
    for source in (["--url", server.client.base_url], ["--model", tmp_path]):
        assert run_in_process("explain", log, *source, "--json") == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1]
    (cause,) = reports[0]["causes"]
    assert (cause["cause"], cause["lines"]) == ("The system prompt changes after 'It is'", [2, 3, 4])
    assert total(server, "prompt_tokens") == before


@pytest.mark.full
@pytest.mark.parametrize("is_stock", [False, True], ids=["ours", "stock"])
def test_with_no_flag_notes_and_tags_cost_only_stock_its_hits(chat_model, tmp_path, is_stock):
    """The three fixes of `upstream_fixes/agents`."""

    def hits(api, change=lambda body: body):
        for turn in (4, 5):
            before = total(server, "prompt_tokens_cached")
            answer = server.post(PATHS[api], **change(BODIES[api](f"Rules of {api}. " * 8, turn))).raise_for_status()
        return total(server, "prompt_tokens_cached") - before, answer.json()["usage"]

    def with_only_a_tag(body):
        tagged = {"role": "system", "content": [{"type": "input_text", "text": body["instructions"]}]}
        items = [tagged, *(item for item in body["input"] if item.get("role") != "developer")]
        return body | dict(instructions=None, input=items)

    with serving(chat_model, tmp_path, STOCK if is_stock else {}) as server:
        (with_notes, usage), (with_a_tag, _) = hits("messages"), hits("responses", with_only_a_tag)
    assert [with_notes < 5 * BLOCK, with_a_tag < 5 * BLOCK] == [is_stock] * 2
    assert usage.get("cache_read_input_tokens") == (None if is_stock else with_notes)
