"""examples/replicas: its files by their own tools, and the replicas' flags by vLLM's parser."""

import os
import re
import shlex
import subprocess
from configparser import ConfigParser

import pytest
import yaml

from rigs import harness, recipes
from vllm_ascend_cache import settings

EXAMPLE = harness.EXAMPLES / "replicas"
GIB = 1 << 30
# What docs/replicas.md says that a replica needs besides its host tier.
OTHER_GIB = 12
SECONDS_TO_FLUSH = 60


@pytest.fixture(scope="module")
def service():
    return yaml.safe_load(subprocess.check_output(["docker-compose", "config"], cwd=EXAMPLE))["services"]["vllm"]


def gib_needed(env):
    return int(env["REPLICAS"]) * (int(env["HOST_GIB"]) + OTHER_GIB)


@pytest.mark.line("0.23")
def test_the_container_has_the_chips_room_for_the_host_tiers_and_time_to_stop(service):
    env = service["environment"]
    written = yaml.safe_load((EXAMPLE / "compose.yaml").read_text())["services"]["vllm"]
    assert re.findall(r"davinci(\d+)", str(written["devices"])) == list(map(str, range(int(env["REPLICAS"]))))
    assert int(written["mem_limit"].removesuffix("g")) >= gib_needed(env)
    assert int(written["stop_grace_period"].removesuffix("s")) > SECONDS_TO_FLUSH
    assert f"{env['VLLM_ASCEND_CACHE_DISK_DIR']}:{env['VLLM_ASCEND_CACHE_DISK_DIR']}" in written["volumes"]


@pytest.mark.line("0.23")
def test_systemd_accepts_the_unit_which_has_the_containers_command(service):
    (path,) = EXAMPLE.glob("*.service")
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert done.returncode == 0 and path.name not in done.stderr, done.stderr
    (unit := ConfigParser(interpolation=None)).read(path)
    assert shlex.split(unit["Service"]["ExecStart"])[-1].endswith(service["command"][-1])
    assert int(unit["Service"]["MemoryMax"].removesuffix("G")) >= gib_needed(service["environment"])
    assert int(unit["Service"]["TimeoutStopSec"]) > SECONDS_TO_FLUSH


def test_vllm_accepts_the_containers_command_and_prometheus_scrapes_its_ports(service, tmp_path, monkeypatch):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    (printer := tmp_path / "vllm-ascend-cache").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    printer.chmod(0o700)
    for name, value in (service["environment"] | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    command = [part.replace("$$", "$") for part in service["command"]]
    plan = recipes.plan(*subprocess.check_output(command, text=True).splitlines()[1:])

    arguments, env = plan.replica(3)
    given = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments[2:])
    assert (given.host, given.port, given.kv_events_config.endpoint) == ("127.0.0.1", 8103, "tcp://127.0.0.1:8203")
    assert given.kv_offloading_size == 16
    assert harness.LINE == "0.23" or given.enable_scale_out
    options = settings.parse(env := service["environment"] | env)
    assert (options.event_format, options.event_bind, options.disk_size) == ("router", True, 1024 * GIB)
    assert not settings.misspellings(env)

    jobs = yaml.safe_load((EXAMPLE / "prometheus.yml").read_text())["scrape_configs"]
    scraped = [f"http://{target}/metrics" for job in jobs for target in job["static_configs"][0]["targets"]]
    assert scraped == [*(f"{plan.replica_url(number)}/metrics" for number in range(8)), plan.router_metrics_url]
