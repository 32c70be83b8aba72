"""A real Prometheus scrapes a vision server with everything on, and answers every query of the examples.

The commands for a running server use it too, since it has every tier.
"""

import json
import os
import re
import signal
import subprocess

import httpx
import pytest
import yaml

from rigs import harness, recipes, servers
from rigs.commands import UploadFault, check, clear, warm
from rigs.media import TEMPLATE, as_url, chat, image
from rigs.stopping import WRITING, accounts, has_ended, listeners, stalled, turns_away
from rigs.tiers import IS_SIMULATED, disk
from rigs.waiting import wait_until

MONITORING = harness.EXAMPLES / "monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with servers.Valkey(tmp_path_factory.mktemp("valkey")) as running:
        yield running


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("monitored")


@pytest.fixture(scope="module")
def fault(directory):
    return UploadFault(directory)


@pytest.fixture(scope="module")
def server(vision_model, store, directory, fault):
    env = harness.FORK | fault.env | disk(directory / "disk") | {"VLLM_ASCEND_CACHE_STORE_URL": store.url}
    options = dict(chat_template=TEMPLATE, max_model_len=256, max_num_batched_tokens=256, kv_offloading_size=0.05)
    with harness.server(vision_model, directory, env, recipes.flags("vision"), **options) as running:
        yield running


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """Returns a function that gives the `data` of a call to its API."""
    directory, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{servers.free_port()}"
    config = (MONITORING / "prometheus.yml").read_text().replace("15s", "200ms")
    config = config.replace("alerts.yml", str(MONITORING / "alerts.yml")).replace(
        ":8000", f":{server.client.base_url.port}"
    )
    (directory / "prometheus.yml").write_text(config)

    def call(path, **params):
        try:
            reply = httpx.get(f"http://{address}/api/v1/{path}", params=params, trust_env=False)
        except httpx.ConnectError:
            return {"result": []}
        return {"result": []} if reply.status_code == 503 else reply.raise_for_status().json()["data"]

    with subprocess.Popen(
        ["prometheus", f"--web.listen-address={address}", "--log.level=error"], cwd=directory
    ) as process:
        try:
            wait_until(lambda: call("query", query="rate(vllm:num_request_slots[1m])")["result"])
            yield call
        finally:
            process.kill()


def ask(server, text):
    server.post("/v1/chat/completions", messages=chat(text * 130, as_url(image(0))), max_tokens=2).raise_for_status()


def test_every_panel_has_data_and_a_description(server, prometheus):
    for text in (" one", " two"):
        ask(server, text)
    wait_until(lambda: prometheus("query", query='vllm:kv_tier_written_bytes_total{tier="store"} > 0')["result"])
    for query in (target["expr"] for panel in PANELS for target in panel["targets"]):
        plain = re.sub(r"\$(model|replica)", ".*", query).replace("$__rate_interval", "1m")
        assert prometheus("query", query=plain)["result"], query
    assert all(panel["description"] for panel in PANELS)


def test_a_warmed_request_hits_and_the_time_that_it_saved_is_counted(server, prometheus, tmp_path):
    saved = 'vllm:prefill_saved_seconds_total{source="device"}'
    before = float(prometheus("query", query=saved)["result"][0]["value"][1])
    body = dict(messages=chat("Warmed" + " one" * 130, as_url(image(1))), max_completion_tokens=10**6, n=2, stream=True)
    first, second = (warm(server, tmp_path, [body], "--priority=50") for _ in range(2))
    assert (first["warmed_lines"], first["cached_tokens"]) == (1, 0)
    assert second["cached_tokens_by_cache"] == dict(device=128, host=0, disk=0, store=0)
    wait_until(lambda: prometheus("query", query=f"{saved} > {before}")["result"])


def test_of_two_warmed_tenants_the_erased_one_is_gone_and_cold_and_the_other_hits(server, store, directory, tmp_path):
    places = directory / "disk", store.url

    def cached_tokens(salt):
        return warm(server, tmp_path, [dict(prompt=" one" * 130, cache_salt=salt)])["cached_tokens"]

    def stored(salt):
        return [clear(place, "--salt", salt, "--dry-run") for place in places]

    assert [cached_tokens(salt) for salt in ("erased", "other") * 2] == [0, 0, 128, 128]
    wait_until(lambda: stored("erased") == stored("other") == [1, 1])
    assert clear(places[0], "--salt", "erased") == 1
    wait_until(lambda: stored("erased") == [0, 0])  # The engine erases its other tier.
    assert stored("other") == [1, 1]
    assert [cached_tokens(salt) for salt in ("other", "erased", "erased")] == [128, 0, 128]


def test_a_request_that_stores_nothing_leaves_neither_blocks_nor_media(server):
    def held():
        return re.findall(r"^vllm:mm_host_cache_bytes\{.*", server.metrics(), re.MULTILINE)

    def hits(**options):
        body = dict(messages=chat("Private" + " one" * 130, as_url(image(2))), max_tokens=2)
        answer = server.post("/v1/chat/completions", **body, vllm_xargs=options | {"cache_from": "device"})
        return sum(answer.raise_for_status().json()["kv_transfer_params"]["ascend_cache_hits"].values())

    before = held()
    assert [hits(cache_store=0), hits(cache_store=0)] == [0, 0]
    assert held() == before
    assert [hits(), hits(cache_store=0)] == [0, 128]
    assert held() != before


def test_check_restores_from_every_tier(server):
    status, found = check(server)
    assert status == 0, found
    assert [found[cache]["hit_tokens"] for cache in ("device", "host", "disk", "store")] == [128] * 4


@pytest.mark.skipif(not IS_SIMULATED, reason="Only the stand-in can be told to corrupt a block.")
def test_check_notices_a_corrupt_restore(server, fault):
    with fault.zeroing(0, 1 << 30):
        status, found = check(server)
    assert status == 1, found
    assert [name for name, one in found.items() if one["status"] == "failed"] == ["host", "disk", "store"]


def test_every_alert_watches_series_that_exist_and_only_a_fault_raises_one(server, store, prometheus):
    for rule in RULES:
        assert prometheus("query", query=rule["expr"].rsplit(maxsplit=2)[0])["result"], rule["alert"]
    wait_until(lambda: [rule["health"] for rule in prometheus("rules")["groups"][0]["rules"]] == ["ok"] * len(RULES))
    assert not prometheus("alerts")["alerts"]
    store.kill()
    ask(server, " three")
    wait_until(
        lambda: (
            {"KVTierDown", "KVTierFailing"} <= {one["labels"]["alertname"] for one in prometheus("alerts")["alerts"]}
        )
    )


def test_a_forked_engine_does_not_hold_the_port(server):
    """Or, once the API server has closed it, a new connection would wait for as long as the engine saves blocks."""
    assert listeners(server) == [server.pid]


def test_a_stopping_server_fails_its_health_check_while_it_saves_its_blocks(server, directory, prometheus):
    """It comes last, since it ends the server. connector/test_stop.py has the other ways to stop."""
    with stalled(directory / "disk"):
        ask(server, " four")
        os.kill(server.pid, signal.SIGTERM)
        wait_until(lambda: WRITING in server.log())
        wait_until(lambda: turns_away(server))
    wait_until(lambda: has_ended(server.pid))
    ((num_saved, num_lost, _),) = accounts(server.log())
    assert num_saved > 0
    assert num_lost == 0
    wait_until(lambda: "ReplicaDown" in {one["labels"]["alertname"] for one in prometheus("alerts")["alerts"]})
