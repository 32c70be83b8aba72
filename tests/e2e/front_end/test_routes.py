"""On every route in the server's own schema, each cache option reaches the engine, or the request gets a 400."""

import asyncio
import base64
import json
from contextlib import contextmanager
from unittest import mock

import pytest
from fastapi.routing import APIWebSocketRoute
from starlette.websockets import WebSocketDisconnect
from vllm import SamplingParams
from vllm.entrypoints.openai.responses.context import SimpleContext

from rigs import harness, media, no_engine
from tests.e2e.front_end import routes, support
from tests.e2e.front_end.support import CHAT, PLAIN, PRIVATE, TEMPLATE, sent
from vllm_ascend_cache.request_options import RequestOptions, current

SALT = "租户 1"
ALL = {"cache_store": 0, "cache_priority": 40, "cache_ttl": 60}
HEADERS = {"X-Cache-Salt": SALT.encode(), "X-Cache-Store": "0", "X-Cache-Priority": "40", "X-Cache-TTL": "60"}
EXPECTED = SALT, RequestOptions(40, 60, stores=False)
CONTRARY = {"cache_salt": "another", "vllm_xargs": {"cache_store": 1, "cache_priority": 90}}
# Fields for the body, and headers.
WAYS = [
    ({"cache_salt": SALT, "vllm_xargs": ALL}, {}),
    ({"vllm_xargs": {"cache_salt": SALT}, **ALL}, {}),
    ({}, HEADERS),
    (CONTRARY, HEADERS),
]
# The same, and what the refusal must name.
MISTAKES = [
    ({"cache_stor": 0}, {}, "cache_stor"),
    ({"vllm_xargs": {"cacheSalt": "a"}}, {}, "cacheSalt"),
    ({"cache_salt": ""}, {}, "cache_salt"),
    ({}, {"X-Cache-Store": "never"}, "X-Cache-Store"),
]
HARMLESS = {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "vllm_xargs": {"cache_size": 1}}


@contextmanager
def server(model, tasks, **options):
    env = dict(VLLM_SERVER_DEV_MODE="1", VLLM_ENABLE_RESPONSES_API_STORE="1", VLLM_ENABLE_COHERE_API="1")
    if harness.LINE != "0.23" and "generate" in tasks:
        options["enable_scale_out"] = True
    with (
        mock.patch.dict("os.environ", env),
        no_engine.server(model, tasks, chat_template=TEMPLATE, **options) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def generator(text_model):
    with server(text_model, ("generate",)) as client:
        yield client


@pytest.fixture(scope="module", params=["embed", "classify"])
def pooler(request, text_model):
    with server(
        text_model, (request.param,), **support.POOLING if request.param == "embed" else support.RERANKER
    ) as client:
        yield client


@pytest.fixture(scope="module")
def listener(speech_model):
    """vLLM's decoders of sound files are optional packages, so any upload stands for one second of noise."""
    options = dict(hf_overrides={"architectures": ["Qwen3ASRRealtimeGeneration"]}, limit_mm_per_prompt={"audio": 1})
    with (
        mock.patch("vllm.entrypoints.speech_to_text.base.serving.load_audio", return_value=media.sound(0, 1)),
        server(speech_model, ("transcription", "realtime"), **options) as client,
    ):
        yield client


def paths_of(client, known):
    """Those that take a body or a socket. Fails on one that is neither `known` nor without a prompt."""
    schema = client.get("/openapi.json").json()["paths"]
    paths = {path for path, methods in schema.items() if methods.keys() - {"get", "head"}}
    paths |= {route.path for route in client.app.routes if isinstance(route, APIWebSocketRoute)}
    # 0.35 lists these for every model, and serves them only for some.
    paths -= {"/v1/decisions", "/v1/systemone"} - set(known)
    assert paths - {*known, *routes.OTHERS} == set()
    return sorted(paths & set(known))


def post(client, path, body, headers=None):
    return client.post(path, json={"model": "m"} | body, headers=headers)


def check(client, path, send):
    """`send(fields, headers)` makes a request."""
    client.core.take()
    for (fields, headers), expected in [*((way, EXPECTED) for way in WAYS), (({}, {}), (None, PLAIN))]:
        response = send(fields, headers)
        assert response.status_code == 200, (path, fields, response.text)
        assert set(sent(client.core)) == {expected}, (path, fields, headers)
    for fields, headers, name in MISTAKES:
        response = send(fields, headers)
        assert (response.status_code, name in response.text) == (400, True), (path, fields, response.text)
        assert client.core.take() == []


def check_bodies(client, path, bodies):
    for body in bodies:
        check(client, path, lambda fields, headers, body=body: post(client, path, body | fields, headers))


def test_every_route_that_generates(generator):
    paths = set(paths_of(generator, routes.GENERATING | routes.RENDERING)) & routes.GENERATING.keys()
    assert len(paths) >= 8
    for path in sorted(paths):
        check_bodies(generator, path, routes.GENERATING[path])


def test_every_route_that_renders_passes_the_options_on(generator):
    paths = set(paths_of(generator, routes.GENERATING | routes.RENDERING)) & routes.RENDERING.keys()
    assert len(paths) >= 2

    def render_and_generate(fields, headers):
        response = post(generator, path, routes.RENDERING[path] | fields, headers)
        if response.is_error:
            return response
        rendered = response.json()
        return post(generator, "/inference/v1/generate", rendered[0] if isinstance(rendered, list) else rendered)

    for path in sorted(paths):
        check(generator, path, render_and_generate)


def test_every_route_that_pools(pooler):
    paths = paths_of(pooler, routes.POOLING)
    assert len(paths) >= 8
    for path in paths:
        check_bodies(pooler, path, routes.POOLING[path])


@contextmanager
def rendering_media(client):
    """Yields the salt of each prompt whose media are processed, and whether that thread may store them."""
    renderer, seen = client.engine.renderer, []
    process_prompt, processor = renderer._process_tokens_async, type(renderer.get_mm_processor())
    apply = processor.apply

    def note_salt(prompt, **kwargs):
        seen.append(prompt.get("cache_salt"))
        return process_prompt(prompt, **kwargs)

    def note_stores(*args, **kwargs):
        seen.append(current.get().stores)
        return apply(*args, **kwargs)

    with (
        mock.patch.object(renderer, "_process_tokens_async", note_salt),
        mock.patch.object(processor, "apply", note_stores),
    ):
        yield seen


def upload(client, path, fields, headers=None):
    form = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in fields.items()}
    return client.post(path, data={"model": "m", "language": "en"} | form, files={"file": b"noise"}, headers=headers)


def test_every_route_that_takes_speech(listener):
    paths = paths_of(listener, [*routes.SPEECH, *routes.WEBSOCKETS, "/invocations"])
    assert {*routes.SPEECH, *routes.WEBSOCKETS} <= set(paths)
    for path in routes.SPEECH:
        check(listener, path, lambda fields, headers, path=path: upload(listener, path, fields, headers))
        with rendering_media(listener) as seen:
            upload(listener, path, {"cache_salt": SALT, "vllm_xargs[cache_store]": "0", "stream": "true"})
        assert seen == [SALT, False]


def transcribe(socket, **update):
    """The last event."""
    socket.send_json({"type": "session.update", "model": "m"} | update)
    socket.send_json({"type": "input_audio_buffer.commit"})
    socket.send_json({"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(32000)).decode()})
    socket.send_json({"type": "input_audio_buffer.commit", "final": True})
    while (event := socket.receive_json())["type"] not in ("transcription.done", "error"):
        pass
    return event


@pytest.mark.parametrize(("fields", "headers"), WAYS)
def test_a_websocket_takes_options_in_its_handshake_or_in_an_event(listener, fields, headers):
    listener.core.take()
    with rendering_media(listener) as seen, listener.websocket_connect("/v1/realtime", headers=dict(headers)) as socket:
        assert transcribe(socket, **fields)["type"] == "transcription.done"
    assert set(sent(listener.core)) == {EXPECTED}
    assert seen[:2] == [SALT, False]


@pytest.mark.parametrize(("fields", "headers", "name"), MISTAKES)
def test_a_websocket_with_a_mistake_is_closed_before_it_hears_anything(listener, fields, headers, name):
    listener.core.take()
    with listener.websocket_connect("/v1/realtime", headers=dict(headers)) as socket:
        error = transcribe(socket, **fields)["error"] if fields else ""
        with pytest.raises(WebSocketDisconnect) as closing:
            socket.receive_json()
    assert closing.value.code == 1008
    assert name in error + closing.value.reason
    assert listener.core.take() == []


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_what_is_harmless_is_served(generator, path):
    body = routes.GENERATING[path][0] | HARMLESS | {"cache_control": {"type": "ephemeral"}}
    generator.core.take()
    assert post(generator, path, body, {"Cache-Control": "no-store", "X-Cache-Key": "k"}).status_code == 200
    assert sent(generator.core) == [(None, PLAIN)]
    assert generator.get("/v1/models", headers={"X-Cache-Salt": ""}).status_code == 200


def test_another_plugins_xargs_still_reach_the_engine(generator):
    post(generator, "/v1/completions", {"prompt": "Hello", "vllm_xargs": {"theirs": 1}}, HEADERS)
    assert generator.core.take()[-1].sampling_params.extra_args == {"theirs": 1} | ALL


@pytest.mark.parametrize("salt", ["a/b", "a" * 200])
def test_a_salt_that_vllm_refuses_in_a_body_is_refused_in_a_header(generator, salt):
    body = routes.GENERATING["/generative_scoring"][0]
    in_body = post(generator, "/v1/completions", {"prompt": "Hello", "cache_salt": salt})
    assert post(generator, "/generative_scoring", body, {"X-Cache-Salt": salt}).status_code == in_body.status_code


def test_a_later_turn_keeps_the_earlier_ones_private(generator):
    def turn(earlier=None, **fields):
        response = post(generator, "/v1/responses", dict(input="Hello", previous_response_id=earlier, **fields))
        return response.json()["id"]

    generator.core.take()
    turn(turn(turn(cache_salt="a", cache_store=0)), cache_store=1, cache_salt="b")
    turn(turn())
    assert sent(generator.core) == [("a", PRIVATE), ("a", PRIVATE), ("b", PRIVATE), (None, PLAIN), (None, PLAIN)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_turn_after_a_tool_call_has_the_options_too(generator, stream):
    tool = dict(need_builtin_tool_call=mock.Mock(side_effect=[True, False]), call_tool=mock.AsyncMock())
    generator.core.take()
    with mock.patch.multiple(SimpleContext, **tool, append_tool_output=mock.Mock()):
        post(generator, "/v1/responses", dict(input="Hello", stream=stream), HEADERS)
    assert sent(generator.core) == [EXPECTED] * 2


def test_a_plugins_route_cannot_forget_them(generator):
    async def generate():
        async for _ in generator.engine.generate("Hello", SamplingParams(), "its own"):
            pass

    async def theirs():
        await asyncio.create_task(generate())

    with mock.patch.object(generator.app.router, "routes", list(generator.app.routes)):
        generator.app.add_api_route("/theirs", theirs, methods=["POST"], include_in_schema=False)
        check_bodies(generator, "/theirs", [{"messages": CHAT}])
