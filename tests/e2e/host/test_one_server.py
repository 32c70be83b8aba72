"""Two real replicas, the real router and a key: every route behaves as one server's."""

import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rigs import harness, replicas
from rigs.commands import run_in_process
from tests.e2e.front_end.routes import GENERATING

pytestmark = harness.full_except_on("0.35")
KEY = "hunter2"
BLOCK = 128


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    flags = ["--num-gpu-blocks-override", 64, "--enforce-eager"]
    with replicas.fleet("vision", tmp_path_factory.mktemp("host"), 2, flags, KEY) as running:
        yield running


@pytest.fixture(scope="module")
def routes(fleet):
    paths = fleet.client.get("/openapi.json").raise_for_status().json()["paths"]
    return [(method, path) for path, methods in paths.items() for method in methods]


def test_every_route_answers_with_the_key_as_a_replica_does_and_none_without(fleet, routes):
    assert len(routes) > 20
    for method, path in routes:
        options = dict(json={}) if method == "post" else {}
        status = fleet.client.request(method, path, **options).status_code
        assert 401 != status == fleet.client.request(method, fleet.replicas[0] + path, **options).status_code, path
        without = httpx.request(method, fleet.host.url + path, trust_env=False, **options)
        assert without.status_code == (200 if path == "/health" else 401), path


def lengthened(body):
    """With a prompt of its own, of a few blocks."""
    text = str(secrets.randbits(900))
    body = json.loads(json.dumps(body).replace("Hello", text))
    return body | ({"token_ids": [30 + int(digit) for digit in text]} if "token_ids" in body else {})


def num_cached(fleet):
    page = fleet.client.get("/metrics").text
    return sum(map(float, re.findall(r"^vllm:prompt_tokens_cached_total.* (\S+)$", page, re.MULTILINE)))


def test_the_headers_hold_on_every_route_that_generates(fleet, routes):
    # The last two need a model that was trained for them.
    paths = {path for _, path in routes} & GENERATING.keys() - {"/v1/decisions", "/v1/systemone"}
    assert {"/v1/messages", "/v1/responses", "/invocations", "/generative_scoring"} < paths

    def hits(path, body, **headers):
        before = num_cached(fleet)
        # One id keeps them on one replica, on any route.
        headers = {f"X-Cache-{name}": value for name, value in headers.items()} | {"X-Session-Id": path}
        fleet.client.post(path, json=body | {"model": fleet.model}, headers=headers).raise_for_status()
        return num_cached(fleet) - before

    for path in sorted(paths):
        body = lengthened(GENERATING[path][0])
        private = [hits(path, body, Salt="one", Store="0") for _ in range(2)]
        assert private == [0, 0], path
        cold, again, another = (hits(path, body, Salt=salt) for salt in ("one", "one", "two"))
        # The prompts of one request may hit each other.
        assert cold == another < again, path
        assert fleet.client.post(path, json=body, headers={"X-Cache-Priority": "high"}).status_code == 400, path


@pytest.mark.parametrize(
    ("path", "fields", "headers"),
    [
        ("/v1/messages", {}, {}),
        ("/v1/chat/completions", {"cache_salt": "tenant"}, {}),
        ("/v1/chat/completions", {}, {"X-Cache-Salt": "tenant"}),
    ],
    ids=["messages", "salted", "salt in a header"],
)
def test_conversations_with_no_id_use_both_replicas_and_stay_on_theirs(fleet, path, fields, headers):
    chats = [[{"role": "user", "content": str(secrets.randbits(900))}] for _ in range(4)]

    def send(chat):
        body = dict(model=fleet.model, messages=chat, max_tokens=8) | fields
        fleet.client.post(path, json=body, headers=headers).raise_for_status()

    before = list(map(fleet.num_answered, fleet.replicas))
    with ThreadPoolExecutor(len(chats)) as pool:
        list(pool.map(send, chats))
    assert all(fleet.num_answered(url) > count for url, count in zip(fleet.replicas, before, strict=True))
    for chat in chats * 2:
        chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
        cached, restored = num_cached(fleet), fleet.restored()
        send(chat)
        # On another replica, the hit would have come from the disk.
        assert num_cached(fleet) - cached >= 2 * BLOCK and fleet.restored() == restored


def test_warm_and_status_take_the_whole_host(fleet, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    (path := tmp_path / "requests.jsonl").write_text(json.dumps({"prompt": str(secrets.randbits(900))}))
    for _ in range(2):
        assert run_in_process("warm", path, "--url", fleet.host.url, "--json") == 0
        servers = json.loads(capsys.readouterr().out)["servers"]
    assert [one["cached_tokens_by_cache"]["device"] for one in servers] == [2 * BLOCK] * 2
    assert run_in_process("status", *fleet.replicas, "--json") == 0
    for row in json.loads(capsys.readouterr().out)["replicas"]:
        assert row["hit_tokens"]["device"] >= 2 * BLOCK and row["mean_first_token_seconds"] > 0
        assert row["main_miss_cause"] in row["missed_tokens"] and row["tiers"] == {"host": "ok", "disk": "ok"}
