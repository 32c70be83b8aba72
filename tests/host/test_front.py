"""The front and the real vllm-router, before replicas that answer with what they were sent."""

import asyncio
import gzip
import json
from contextlib import ExitStack

import aiohttp
import httpx
import pytest

from rigs import hosts
from rigs.commands import run_in_process
from rigs.waiting import wait_until

KEY = "hunter2"
NUM_REPLICAS = 4
PATHS = """/v1/chat/completions /v1/completions /v1/messages /v1/responses /v1/embeddings /v1/rerank /rerank /pooling
/invocations /generative_scoring /inference/v1/generate /tokenize /v1/chat/completions/batch""".split()  # noqa: SIM905
OPTIONS = {"X-Cache-Salt": "tenant", "X-Cache-Store": "0", "X-Cache-Priority": "7", "X-Cache-TTL": "9"}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    directory = tmp_path_factory.mktemp("host")
    env, flags = hosts.with_a_fake_vllm(directory), ["--api-key", KEY, "second"]
    with hosts.serving("model", directory, NUM_REPLICAS, flags, env, KEY) as running:
        yield running


def states(host):
    return [host.client.get(f"{url}/state").json() for url in host.replicas]


def num_held(host):
    return [state["held"] for state in states(host)]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("headers", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("path", PATHS)
def test_a_request_arrives_as_it_was_sent(host, path, headers):
    body = '{"messages": [{"role": "user", "content": "a", "odd": 1}],  "prompt": "a", "temperature": 0.1, "x": 1e999}'
    target = path + "?cache_salt=a%2Fb" * bool(headers)
    seen = host.client.post(target, content=body, headers=headers | {"Content-Type": "application/json"}).json()
    assert (seen["path"], seen["body"]) == (target, body)
    assert headers.items() <= seen["headers"].items()


@pytest.mark.parametrize("body", [b"", b"{", b"[" * 100_000, b'{"messages": 1}', b'{"prompt": "\\ud800"}', b"\xff"])
def test_a_body_that_the_router_would_refuse_is_left_to_the_replica(host, body):
    for path in PATHS[:3]:
        assert host.client.post(path, content=body).json()["body"] == body.decode("latin-1")


def test_a_form_and_a_compressed_body_pass(host):
    seen = host.client.post("/v1/audio/transcriptions", files={"file": b"\x00\xff"}, headers=OPTIONS).json()
    assert "\x00\xff" in seen["body"] and seen["headers"]["X-Cache-Salt"] == "tenant"
    packed = gzip.compress(b"{}")
    seen = host.client.post("/pooling", content=packed, headers={"Content-Encoding": "gzip"}).json()
    assert seen["body"] == packed.decode("latin-1")


def test_a_salt_keeps_its_bytes_or_is_refused(host):
    assert (
        host.client.post("/pooling", headers={"X-Cache-Salt": "盐".encode()}).json()["headers"]["X-Cache-Salt"] == "盐"
    )
    assert host.client.post("/pooling", headers={"X-Cache-Salt": b"a\xff"}).status_code == 400


@pytest.mark.parametrize("path", [*PATHS, "/metrics", "/replicas", "/replicas/0/invocations", "//health", "/workers"])
def test_no_route_works_without_a_key_and_each_with_any(host, path):
    method = "POST" if path in PATHS else "GET"
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": KEY}, {"X-Api-Key": b"\xff"}):
        assert httpx.request(method, host.url + path, headers=headers, trust_env=False).status_code == 401
    for headers in ({"Authorization": "bearer second"}, {"X-Api-Key": KEY}):
        assert httpx.request(method, host.url + path, headers=headers, trust_env=False).status_code == 200


def test_the_health_check_needs_no_key_and_the_key_is_shown_nowhere(host):
    assert httpx.get(f"{host.url}/health", trust_env=False).status_code == 200
    assert KEY not in host.log()
    for name in ("replica-0", "router"):
        with open(f"/proc/{host.pid_of(name)}/cmdline") as file:
            assert KEY not in file.read()


def test_the_relay_lends_its_key_to_nothing_but_tokenizing(host):
    relay = f"http://127.0.0.1:{host.port + 97}/0"
    for path in ("/v1/chat/completions", "/v1/completions/render/../../messages", "/invocations"):
        assert httpx.post(relay + path, json={}, trust_env=False).status_code == 404


def test_a_private_prompt_is_not_sent_to_be_tokenized(host):
    def num_tokenized():
        return sum(state["paths"].count("/v1/chat/completions/render") for state in states(host))

    before, body = num_tokenized(), {"model": "model", "messages": [user("Hello")]}
    host.client.post("/v1/chat/completions", json=body, headers={"X-Cache-Store": "0"})
    host.client.post("/v1/chat/completions?cache_salt=a", json=body)
    for fields in ({"vllm_xargs": {"cache_store": 0}}, {"cache_store": "0"}, {"cacheStore": 0}):
        host.client.post("/v1/chat/completions", json=body | fields)
    assert num_tokenized() == before
    host.client.post("/v1/chat/completions", json=body | {"cache_priority": 5, "prompt_cache_key": "a"})
    assert num_tokenized() > before


@pytest.mark.parametrize("path", PATHS[:3])
def test_a_stream_passes_at_once_and_so_does_a_hang_up(host, path):
    body = {"model": "model", "messages": [user("Hello")], "prompt": "Hello", "hold": True}
    with host.client.stream("POST", path, json=body | {"stream": True}) as answer:
        number = int(next(lines := answer.iter_lines()))
        assert num_held(host)[number] == 1
        del lines
    wait_until(lambda: not any(num_held(host)))
    with pytest.raises(httpx.ReadTimeout):
        host.client.post(path, json=body, timeout=0.5)
    wait_until(lambda: not any(num_held(host)))


def turn(kind, name, number):
    """The path, the body and the headers of a conversation's turn. All conversations share a long system prompt."""
    system, earlier = "Be brief. " * 100, [f"Question {at} of conversation {name}. " * 3 for at in range(number)]
    last = f"Question {number} of conversation {name}. " * 3
    chat = [one for text in earlier for one in (user(text), {"role": "assistant", "content": f"Answer {number}"})]
    if kind == "messages":
        tagged = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", system)]
        marked = user([{"type": "text", "text": last, "cache_control": {"type": "ephemeral"}}])
        return "/v1/messages", {"system": tagged, "messages": [*chat, marked]}, {}
    if kind == "responses":
        return "/v1/responses", {"instructions": system, "input": [*chat, user(last)]}, {}
    if kind == "salted text":
        return "/v1/completions", {"prompt": "".join([system, *earlier, last]), "cache_salt": "tenant"}, {}
    if kind == "own id":
        return "/v1/messages", {"messages": [user(last)]}, {"X-Session-Id": name}
    body = {"model": "model", "messages": [{"role": "system", "content": system}, *chat, user(last)]}
    if kind == "salt in a header":
        return "/v1/chat/completions", body, {"X-Cache-Salt": "other"}
    return "/v1/chat/completions", body | {"cache_salt": "tenant"}, {}


@pytest.mark.parametrize("kind", ["messages", "responses", "salted chat", "salt in a header", "salted text", "own id"])
def test_conversations_spread_out_and_stay_on_their_replica(host, kind):
    names, homes = [f"{kind} {number}" for number in range(2 * NUM_REPLICAS)], []
    with ExitStack() as stack:
        for name in names:
            path, body, headers = turn(kind, name, 0)
            held = host.client.stream("POST", path, json=body | {"hold": True, "stream": True}, headers=headers)
            homes.append(int(next(lines := stack.enter_context(held).iter_lines())))
            stack.callback(lines.close)
    assert sorted(homes) == sorted([*range(NUM_REPLICAS)] * 2)
    wait_until(lambda: not any(num_held(host)))
    for number in (1, 2, 3):
        requests = [turn(kind, name, number) for name in names]
        assert [
            host.client.post(path, json=body, headers=more).json()["replica"] for path, body, more in requests
        ] == homes


def test_a_websocket_passes_with_its_headers_and_its_reason_for_closing(host):
    async def talk():
        headers = OPTIONS | {"Authorization": f"Bearer {KEY}"}
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{host.url}/v1/realtime", headers=headers) as socket,
        ):
            await socket.send_str("Hello, ")
            return await socket.receive_str(), (await socket.receive())[1:]

    assert asyncio.run(talk()) == ("Hello, tenant", (4000, "done"))


@pytest.mark.parametrize("prefix", ["", "/replicas/0"])
def test_a_preflight_has_no_key_and_so_opens_no_websocket(host, prefix):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13", "X-Cache-Salt": "a"}
    headers["Sec-WebSocket-Key"] = "A" * 22 + "=="
    assert httpx.options(f"{host.url}{prefix}/v1/realtime", headers=headers, trust_env=False).status_code == 400


def test_a_preflight_reaches_one_replica_without_its_body_and_nothing_is_rendered(host):
    before, body = states(host), {"model": "model", "messages": [user("a")]}
    seen = httpx.request("OPTIONS", host.url + PATHS[0], json=body, trust_env=False).json()
    new = [path for old, now in zip(before, states(host), strict=True) for path in now["paths"][len(old["paths"]) :]]
    assert (new, seen["body"]) == ([PATHS[0]], "")


def test_a_stored_response_is_found_on_its_replica(host):
    assert [host.client.get(f"/v1/responses/{number}").json()["replica"] for number in range(4)] == [0, 1, 2, 3]
    assert host.client.get("/v1/responses/9").status_code == 404


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/reset_prefix_cache"])
def test_what_changes_an_engine_reaches_every_replica(host, path):
    assert host.client.post(path, json={}).status_code == 200
    assert [state["paths"].count(path) for state in states(host)] == [1] * NUM_REPLICAS


def test_the_hosts_address_shows_every_replica(host, monkeypatch, capsys):
    assert 'vllm:num_requests_running{replica="3"} 3.0' in host.client.get("/metrics").text
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert run_in_process("status", host.url, "--json") == 0
    rows = json.loads(capsys.readouterr().out)["replicas"]
    assert [(row["url"], row["running"]) for row in rows] == [(f"{host.url}/replicas/{at}", at) for at in range(4)]
