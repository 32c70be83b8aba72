"""What `serve` does when a process dies or a signal comes. The router is real, and the replicas are made up."""

import json
import os
import re
import signal
import ssl
import subprocess

import httpx
import psutil
import pytest

from rigs import hosts
from rigs.commands import run_in_process
from rigs.waiting import wait_until


@pytest.fixture
def env(tmp_path):
    return hosts.with_a_fake_vllm(tmp_path)


def answering(host, count=8):
    answers = [host.client.post("/v1/messages", json={}, headers={"X-Session-Id": str(at)}) for at in range(count)]
    return {answer.raise_for_status().json()["replica"] for answer in answers}


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_others_serve_while_a_replica_fails_to_restart_and_while_the_router_is_down(tmp_path, env, capsys):
    with hosts.serving("model", tmp_path, 2, env=env) as host:
        with host.client.stream("POST", "/v1/messages", json={"hold": True, "stream": True}) as answer:
            victim = int(next(lines := answer.iter_lines()))
            (tmp_path / f"broken-{victim}").touch()
            os.kill(host.pid_of(f"replica-{victim}"), signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                next(lines)
        assert answering(host) == {1 - victim}
        host.await_line("The next try", times=3)
        assert re.findall(r"next try is in (\d+) s", host.log()) == ["1", "2", "4"]
        assert f"replica-{victim} | ValueError: this replica is broken" in host.log()
        assert answering(host) == {1 - victim}
        assert host.client.post("/reset_prefix_cache").status_code == 503
        assert run_in_process("status", host.url, "--json") == 1
        assert [row["up"] for row in json.loads(capsys.readouterr().out)["replicas"]] == [victim == 1, victim == 0]

        (tmp_path / f"broken-{victim}").unlink()
        os.kill(host.pid_of("router"), signal.SIGKILL)
        assert answering(host) == {1 - victim}
        host.await_line("router is ready", times=2)
        host.await_line(f"replica-{victim} is ready", times=2)
        assert host.client.post(f"/replicas/{victim}/pooling").json()["replica"] == victim


def test_a_router_that_outgrows_its_limit_is_restarted_and_no_request_fails(tmp_path, env):
    with hosts.started("model", tmp_path, 2, ["--router-memory", "1MiB"], env) as host:
        host.await_line("replica-0 is ready")
        wait_until(lambda: answering(host) and host.log().count("router has grown beyond") >= 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_each_replica_has_time_to_write_its_blocks_and_nothing_is_left(tmp_path, env, number):
    with hosts.serving("model", tmp_path, 2, env=env) as host:
        pids = list(map(host.pid_of, ["replica-0", "replica-1", "router"]))
        host.process.send_signal(number)
        assert host.process.wait(60) == (-number if number == signal.SIGKILL else 0)
        wait_until(lambda: all(map(has_ended, pids)))
    assert sorted(path.name for path in tmp_path.glob("flushed-*")) == ["flushed-0", "flushed-1"]


@pytest.mark.parametrize("num_replicas", [1, 2])
def test_it_ends_with_the_cause_if_no_replica_can_start(tmp_path, env, num_replicas):
    for number in range(num_replicas):
        (tmp_path / f"broken-{number}").touch()
    with hosts.started("model", tmp_path, num_replicas, env=env) as host:
        assert host.process.wait(60) == 1
        assert re.search("this replica is broken.*no replica could start", host.log(), re.DOTALL)


def test_one_replica_with_a_key_and_tls_has_no_open_route(tmp_path, env):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with hosts.serving("model", tmp_path, 1, ["--ssl-certfile", certificate, "--ssl-keyfile", key], env, "k") as host:
        url, options = f"https://127.0.0.1:{host.port}/invocations", dict(trust_env=False)
        options["verify"] = ssl.create_default_context(cafile=certificate)
        assert httpx.post(url, **options).status_code == 401
        assert httpx.post(url, headers={"Authorization": "Bearer k"}, **options).json()["replica"] == 0
        assert "router" not in host.log()
