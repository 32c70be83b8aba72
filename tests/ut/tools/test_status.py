"""`status` against made-up pages. tests/e2e/host runs it on real replicas."""

import json
import re
import signal

import pytest

from vllm_ascend_cache.tools.main import main


def page(scale=1, store_is_up=1, engine="0"):
    counters = {
        "prompt_tokens_total{": 1000,
        'prompt_tokens_by_source_total{source="local_cache_hit",': 500,
        'prompt_tokens_by_source_total{source="external_kv_transfer",': 200,
        'kv_tier_hits_total{tier="host",': 200,
        'kv_tier_hits_total{tier="disk",': 0,
        'kv_tier_hits_total{tier="store",': 0,
        'kv_tier_timeouts_total{tier="disk",': 3,
        'prompt_tokens_missed_total{cause="new",': 100,
        'prompt_tokens_missed_total{cause="changed",': 200,
        "time_to_first_token_seconds_count{": 4,
    }
    values = {name: scale * value for name, value in counters.items()}
    values |= {"time_to_first_token_seconds_sum{": 6 * scale**2, 'kv_tier_up{tier="store",': store_is_up}
    values |= {"num_requests_running{": 2, "num_requests_waiting{": 7}
    return "".join(f'vllm:{name}engine="{engine}"}} {value}\n' for name, value in values.items())


def show(server, text, health=200):
    server.pages = {"/health": (health, ""), "/metrics": (200, text)}


@pytest.fixture
def status(capsys):
    def run(*arguments):
        code, (out, err) = main(["status", *arguments]), capsys.readouterr()
        assert "hunter2" not in out + err
        return code, out + err

    return run


def test_each_replica_has_a_row_and_one_that_is_down_has_its_cause(status, server, second_server):
    show(server, page())
    second_server.stop()
    code, out = status(f"{server.url}/v1", second_server.url.replace("//", "//user:hunter2@"))
    _, first, second, cause = (re.split(r"  +", line) for line in out.splitlines())
    hits, tiers = ["70%", "50%", "20%", "0%", "0%"], "host ok; disk 3 timeouts; store ok"
    assert first == [server.url, "up", "2", "7", "1.50 s", *hits, "changed 20%", tiers]
    assert (code, second) == (1, [second_server.url, "down"])
    assert cause[0].startswith(f"{second_server.url} is down: ")


def test_engines_add_up_and_a_tier_is_down_if_any_says_so(status, server):
    show(server, page(store_is_up=0) + page(engine="1"))
    code, out = status(server.url, "--json")
    (row,) = json.loads(out)["replicas"]
    assert (code, row["waiting"], row["hit_tokens"]["device"], row["tiers"]["store"]) == (1, 14, 1000, "down")


@pytest.mark.parametrize(
    "text", ["vllm:num_requests_running 0\n", page(scale=0), "vllm:prompt_tokens_total NaN\nvllm:a 1"]
)
def test_a_server_with_no_traffic_or_no_plugin_is_up(status, server, text):
    show(server, text)
    code, out = status(server.url)
    assert code == 0 and re.search(r" up +\d +\d +- +- ", out)


@pytest.mark.parametrize(
    ("text", "health", "cause"),
    [(page(), 503, "HTTP 503"), ("<html>", 200, "no metrics of vLLM"), ("other 1\n", 200, "no metrics of vLLM")],
)
def test_a_stopping_server_and_a_stranger_are_down(status, server, text, health, cause):
    show(server, text, health)
    code, out = status(server.url)
    assert code == 1 and cause in out


def test_a_missing_key_and_a_bad_url_are_named(status, server):
    server.authorization = "Bearer hunter2"
    assert "VLLM_API_KEY" in status(server.url)[1]
    assert status("ftp://127.0.0.1")[0] == 2


def test_watch_shows_the_last_minute_and_starts_anew_after_a_restart(status, server, monkeypatch):
    later = iter([2, 3, 4, 1])

    async def next_report(seconds):
        if (scale := next(later, None)) is None:
            raise KeyboardInterrupt
        show(server, page(scale))

    show(server, page())
    monkeypatch.setattr("asyncio.sleep", next_report)
    code, out = status(server.url, "--watch", "--json", "--interval=30")
    rows = [json.loads(line)["replicas"][0] for line in out.splitlines() if line.startswith("{")]
    assert [row["prompt_tokens"] for row in rows] == [1000, 1000, 2000, 2000, 1000]
    assert [row["mean_first_token_seconds"] for row in rows] == [1.5, 4.5, 6, 9, 1.5]
    assert code == 128 + signal.SIGINT
