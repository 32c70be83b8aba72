import base64
import gzip
import json
import threading
import time

import pytest

from tests.ut.tools.mock_server import completion, refusal
from vllm_ascend_cache.tools.main import main
from vllm_ascend_cache.tools.warm import command

CHAT = {"messages": [{"role": "user", "content": "你好"}]}
ONE_TOKEN = {"model": "base", "max_tokens": 1, "vllm_xargs": {"cache_from": "device"}}


def as_text(lines):
    return "".join(f"{line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}\n" for line in lines)


@pytest.fixture
def warm(server, tmp_path, capsys):
    """Returns the exit status, the summary and standard error."""

    def run(lines, *flags, url=server.url, as_json=True):
        path = tmp_path / "requests.jsonl"
        path.write_bytes(lines if isinstance(lines, bytes) else as_text(lines).encode())
        status = main(["warm", str(path), "--url", url, "--concurrency=1", *flags, *["--json"] * as_json])
        out, err = capsys.readouterr()
        assert "hunter2" not in out + err
        return status, json.loads(out) if as_json else out, err

    return run


def test_each_kind_of_line_goes_to_its_endpoint_with_one_output_token(warm, server):
    output = dict(max_tokens=99, max_completion_tokens=99, min_tokens=9, n=3, stream=True, stream_options={})
    batch = {"custom_id": "1", "url": "/v1/chat/completions", "body": CHAT | output | {"model": "adapter"}}
    status, summary, _ = warm([{"prompt": "a", "cache_salt": "s", "echo": True, "prompt_logprobs": 1} | output, batch])
    assert (status, summary["warmed_lines"]) == (0, 2)
    assert server.paths == ["/v1/completions", "/v1/chat/completions"]
    assert server.bodies == [ONE_TOKEN | {"prompt": "a", "cache_salt": "s"}, ONE_TOKEN | CHAT | {"model": "adapter"}]


@pytest.mark.parametrize(
    ("body", "path", "one_token"),
    [
        (CHAT | {"system": "Rules", "max_tokens": 2000}, "/v1/messages", {}),
        (CHAT | {"tools": [{"name": "a", "input_schema": {}}]}, "/v1/messages", {}),
        ({"instructions": "Rules", "input": "a"}, "/v1/responses", {"max_output_tokens": 1, "store": False}),
    ],
)
def test_an_agents_body_goes_whole_to_its_own_route(warm, server, body, path, one_token):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 128}
    server.answer = lambda body: (200, {"usage": usage})
    assert warm([body])[1]["prompt_tokens"] == 138
    expected = body | ONE_TOKEN | one_token
    if one_token:
        del expected["max_tokens"]
    assert (server.paths, server.bodies) == ([path], [expected])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_json_array_gives_the_same_as_lines(warm, indent, encoding):
    items = [CHAT, {"prompt": "a]"}, 7, CHAT]
    as_lines, as_array = warm(items), warm(f"\n{json.dumps(items, indent=indent)}\n".encode(encoding))
    assert as_array[1] | {"seconds": 0} == as_lines[1] | {"seconds": 0}
    assert (as_array[1]["warmed_lines"], as_array[1]["failures"][0]["line"]) == (3, 3)


@pytest.mark.parametrize("end", ["", " {}]", "] []"])
def test_a_broken_array_is_named(warm, end):
    status, summary, _ = warm(f'[{{"prompt": "a"}}\n{end}'.encode())
    assert (status, summary["warmed_lines"]) == (2, 1)
    assert "line 2: not a valid JSON array" in summary["error"]


@pytest.mark.parametrize("depth", [200, 900, 990, 1000, 100_000])
def test_deep_nesting_is_refused(warm, server, depth):
    status, summary, _ = warm([f'{{"prompt": "a", "user": {"[" * depth}{"]" * depth}}}'])
    assert (status, server.bodies) == (1, [])
    assert "nested" in summary["failures"][0]["error"]


def test_flags_outrank_the_line_and_its_other_options_stay(warm, server):
    line = {"prompt": "a", "model": "old", "vllm_xargs": {"cache_priority": 1, "cache_from": "disk", "other": 2}}
    warm([line], "--priority=80", "--ttl=60", "--model=adapter", "--data-parallel-rank=3")
    (body,) = server.bodies
    assert body["vllm_xargs"] == {"cache_priority": 80, "cache_ttl": 60, "cache_from": "device", "other": 2}
    assert (body["model"], server.ranks) == ("adapter", {"3"})


def test_a_request_that_asked_not_to_be_cached_is_not_sent(warm, server):
    status, summary, _ = warm([{"prompt": "private", "vllm_xargs": {"cache_store": 0}}])
    assert (status, summary["skipped_lines"], server.bodies) == (0, 1, [])


def test_the_hits_of_every_prompt_are_added_up_by_cache(warm, server):
    server.answer = lambda body: completion(100, {"device": 16, "disk": 32})
    lines = [{"prompt": ["a", "b"]}, {"prompt": [1, 2]}]
    _, summary, _ = warm(lines)
    assert [body["prompt"] for body in server.bodies] == ["a", "b", [1, 2]]
    assert (summary["prompt_tokens"], summary["cached_tokens"]) == (300, 144)
    assert summary["cached_tokens_by_cache"] == {"device": 48, "disk": 96}
    assert "Already cached: 144 (48%): device 48, disk 96." in warm(lines, as_json=False)[1]


def test_a_server_that_reports_no_hits_is_not_taken_for_an_empty_one(warm):
    assert warm([CHAT])[1]["cached_tokens"] is None
    assert "did not report its cache hits" in warm([CHAT], as_json=False)[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_read_as_people_save_it(warm, server, encoding, pack):
    text = as_text(["", CHAT, "  ", CHAT]).replace("\n", "\r\n").rstrip()
    assert warm(pack(text.encode(encoding)))[0] == 0
    assert server.bodies == [ONE_TOKEN | CHAT] * 2


def test_each_bad_line_is_named_and_the_rest_go_on(warm, server, monkeypatch):
    monkeypatch.setattr(command, "MAX_REQUEST_LENGTH", 100)
    server.answer = lambda body: refusal(400, "too long") if body.get("prompt") == "refused" else completion()
    bad = {
        "not valid JSON": b'{"prompt": "a',
        "Expected `object`": b"7",
        "neither `messages` nor `prompt`": b'{"input": "a", "encoding_format": "float"}',
        "`vllm_xargs` must be": b'{"prompt": "a", "vllm_xargs": 1}',
        "over the limit": b'{"prompt": "%s"}' % (b"a" * 350),
        "not UTF-8": '{"prompt": "你好"}'.encode("gbk"),
        "HTTP 400: too long": b'{"prompt": "refused"}',
    }
    status, summary, err = warm(b"".join(line + b'\n{"prompt": "good"}\n' for line in bad.values()))
    assert (status, summary["warmed_lines"], summary["failed_lines"]) == (1, len(bad), len(bad))
    for index, (cause, failure) in enumerate(zip(bad, summary["failures"], strict=True)):
        assert failure["line"] == 2 * index + 1
        assert cause in failure["error"]
        assert f"line {failure['line']}: {failure['error']}" in err


def test_what_comes_before_the_damage_in_a_gzip_file_is_warmed(warm):
    status, summary, _ = warm(gzip.compress(as_text([CHAT] * 5).encode())[:-4], "--concurrency=3")
    assert (status, summary["warmed_lines"]) == (2, 5)
    assert "damaged or cut short" in summary["error"]


def test_no_more_than_the_concurrency_is_sent_or_read_ahead(warm, server, monkeypatch):
    read, answered, ahead, together = [], [], [], threading.Barrier(3, timeout=10)
    real = command.read_past_errors
    monkeypatch.setattr(command, "read_past_errors", lambda *args: (read.append(1) or line for line in real(*args)))

    def answer(body):
        together.wait()
        ahead.append(len(read) - len(answered))
        answered.append(1)
        return completion()

    server.answer = answer
    assert warm([CHAT] * 30, "--concurrency=3")[1]["warmed_lines"] == 30
    assert max(ahead) == 3


def test_a_busy_server_is_asked_again_but_not_for_ever(warm, server):
    answers = iter([refusal(429, "busy"), None, completion(), *[refusal(503, "busy")] * 3])
    server.answer = lambda body: next(answers)
    _, summary, _ = warm([CHAT, CHAT])
    assert (summary["warmed_lines"], summary["failures"]) == (1, [{"line": 2, "error": "HTTP 503: busy"}])


def test_a_slow_answer_fails_only_its_line(warm, server):
    server.answer = lambda body: time.sleep(1.5) if "prompt" in body else completion()
    _, summary, _ = warm([{"prompt": "slow"}, CHAT], "--timeout=1")
    assert (summary["warmed_lines"], summary["failures"]) == (1, [{"line": 1, "error": "no answer came within 1 s"}])


def test_it_stops_when_the_server_goes_away(warm, server):
    server.answer = lambda body: server.stop() or completion()
    status, summary, err = warm([CHAT] * 50)
    assert (status, summary["warmed_lines"], summary["failed_lines"]) == (2, 1, 0)
    assert f"cannot connect to {server.url}" in err


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/", "{}/v1/chat/completions"])
@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_url_can_have_any_usual_form(warm, server, scheme, form):
    assert warm([CHAT], url=form.format(server.url.replace("http://", scheme)))[0] == 0
    assert server.paths == ["/v1/chat/completions"]


def test_a_gateways_prefix_and_query_are_kept(warm, server):
    server.prefix, server.query = "/team%20a", "?key=a%2Bb%26c"
    assert warm([CHAT], url=f"{server.url}/team%20a/v1/?key=a%2Bb%26c")[0] == 0
    assert server.paths == ["/team%20a/v1/chat/completions?key=a%2Bb%26c"]


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "http://", "127.0.0.1:0", "127.0.0.1:99999", "http://[::1"])
def test_a_malformed_url_is_refused(warm, url):
    status, summary, _ = warm([CHAT], url=url)
    assert status == 2
    assert "the URL is not valid" in summary["error"]


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "OPENAI_API_KEY"])
def test_the_key_is_sent_and_never_shown(warm, server, monkeypatch, variable):
    server.authorization = "Bearer hunter2"
    assert "needs an API key" in warm([CHAT])[2]
    monkeypatch.setenv(variable, "not-hunter2")
    status, _, err = warm([CHAT])
    assert (status, server.bodies) == (2, [])
    assert f"refuses the credentials in {variable}" in err
    monkeypatch.setenv(variable, "hunter2\r\n")
    assert warm([CHAT])[0] == 0
    server.answer = lambda body: refusal(400, "hunter2 has no quota")
    assert "*** has no quota" in warm([CHAT])[2]


def test_a_password_in_the_url_is_sent_and_never_shown(warm, server):
    server.authorization = f"Basic {base64.b64encode(b'me:hunter2/').decode()}"
    assert warm([CHAT], url=server.url.replace("//", "//me:hunter2%2F@"))[0] == 0
    assert "credentials in the URL" in warm([CHAT], url=server.url.replace("//", "//me:hunter2@"))[2]
    assert "percent-encode" in warm([CHAT], url=server.url.replace("//", "//me:hunter2/@"))[2]
    server.stop()
    assert "cannot connect" in warm([CHAT], url=server.url.replace("//", "//me:hunter2@") + "?key=hunter2")[2]


def test_a_mistake_in_the_command_is_named_before_anything_is_sent(warm, server, tmp_path, capsys):
    assert "use base or adapter" in warm([CHAT], "--model=other")[2]
    assert "does not list its models" in warm([CHAT], url=f"{server.url}/elsewhere")[2]
    assert "it has no requests" in warm([""])[2]
    assert main(["warm", str(tmp_path / "missing"), "--url", server.url]) == 2
    assert "missing: No such file" in capsys.readouterr().err
    assert server.bodies == []


@pytest.mark.parametrize("again", [[], ["--url"]], ids=["one flag", "two flags"])
def test_every_server_gets_every_line(server, second_server, tmp_path, capsys, again):
    (path := tmp_path / "requests.jsonl").write_text(as_text([CHAT, {"prompt": "a"}]))
    second_server.answer = lambda body: completion(hits={"disk": 4})
    assert main(["warm", "--json", "--concurrency=1", "--url", server.url, *again, second_server.url, str(path)]) == 0
    found = [(one["url"], one["cached_tokens"]) for one in json.loads(capsys.readouterr().out)["servers"]]
    assert found == [(server.url, None), (second_server.url, 8)]
    assert server.bodies == second_server.bodies and len(server.bodies) == 2


def test_a_server_that_is_down_is_named_and_the_others_are_warmed(warm, server, second_server):
    second_server.stop()
    status, out, err = warm([CHAT] * 3, "--url", second_server.url, as_json=False)
    assert status == 2 and f"{server.url}: Warmed 3 line(s)" in out and f"warm: {second_server.url}: " in err
