"""examples/replicas: its files by their own tools, its flags by vLLM's parser, and all of it with real engines."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser

import pytest
import yaml

from rigs import harness, replicas
from rigs.replicas import EXAMPLE
from rigs.waiting import wait_until
from vllm_ascend_cache import settings

GIB = 1 << 30
# What docs/replicas.md says that a replica needs besides its host tier.
OTHER_GIB = 12
SECONDS_TO_FLUSH = 60


@pytest.fixture(scope="module")
def services():
    return yaml.safe_load(subprocess.check_output(["docker-compose", "config"], cwd=EXAMPLE))["services"]


@pytest.mark.line("0.23")
def test_each_container_has_its_chip_room_for_its_host_tier_and_time_to_stop(services):
    env = services["router"]["environment"]
    targets = yaml.safe_load((EXAMPLE / "prometheus.yml").read_text())["scrape_configs"][0]["static_configs"][0]
    written = yaml.safe_load((EXAMPLE / "compose.yaml").read_text())["services"]
    assert len(services) == len(targets["targets"]) + 2 == int(env["REPLICAS"]) + 2 == 10
    for number in range(8):
        service = written[f"replica-{number}"]
        assert service["environment"]["NUMBER"] == str(number) and f"127.0.0.1:{8100 + number}" in targets["targets"]
        assert re.findall(r"davinci(\d+)", str(service["devices"])) == [str(number)]
        assert int(service["mem_limit"].removesuffix("g")) >= int(env["HOST_GIB"]) + OTHER_GIB
        assert int(service["stop_grace_period"].removesuffix("s")) > SECONDS_TO_FLUSH
        assert f"{env['VLLM_ASCEND_CACHE_DISK_DIR']}:{env['VLLM_ASCEND_CACHE_DISK_DIR']}" in service["volumes"]


@pytest.mark.line("0.23")
def test_systemd_accepts_the_units(services):
    units = sorted(EXAMPLE.glob("*.service"))
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), done.returncode) == (2, 0) and "vllm-r" not in done.stderr, done.stderr
    (unit := ConfigParser(interpolation=None)).read(units[0])
    host_gib = int(services["router"]["environment"]["HOST_GIB"])
    assert int(unit["Service"]["MemoryMax"].removesuffix("G")) >= host_gib + OTHER_GIB
    assert int(unit["Service"]["TimeoutStopSec"]) > SECONDS_TO_FLUSH


def test_vllm_accepts_a_containers_command_and_settings(services, tmp_path):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    (printer := tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nenv >"$0.env"\n')
    printer.chmod(0o700)
    service = services["replica-3"]
    command = [part.replace("$$", "$").replace("/examples", str(harness.EXAMPLES)) for part in service["command"]]
    env = os.environ | service["environment"] | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    _, *flags = subprocess.check_output(command, env=env, text=True).splitlines()
    given = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    assert (given.host, given.port, given.kv_events_config.endpoint) == ("127.0.0.1", 8103, "tcp://127.0.0.1:5603")
    assert not given.long_prefill_token_threshold
    assert harness.LINE == "0.23" or given.enable_scale_out
    exported = dict(re.findall(r"^(VLLM_ASCEND_CACHE_\w+)=(.*)$", (tmp_path / "vllm.env").read_text(), re.MULTILINE))
    options = settings.parse(exported)
    assert (options.event_format, options.event_bind, options.disk_size) == ("router", True, 1024 * GIB)
    assert not settings.misspellings(exported)


@pytest.mark.full
@pytest.mark.parametrize("recipe", replicas.DEVICE_BLOCKS)
def test_follow_ups_go_to_their_replica_and_a_restarted_one_hits_the_disk(recipe, tmp_path):
    texts = replicas.first_turns(0, 12)
    with replicas.fleet(recipe, tmp_path) as fleet:
        turns = fleet.converse(texts, lambda _: fleet.router, num_turns=2)
        assert sum(turn.found_its_prefix for turn in turns) >= 0.9 * len(turns), turns
        assert sum(turn.restored["host"] == turn.num_cached > 0 for turn in turns) >= len(turns) / 4, turns
        assert all(map(fleet.num_answered, fleet.replicas))

        victim = fleet.replicas[1]
        os.kill(fleet.pid_of("replica-1"), signal.SIGKILL)
        assert all(fleet.chat(fleet.router, text)[1] for text in texts[:2])
        fleet.await_ready("replica-1", times=2)

        def has_restored():
            with ThreadPoolExecutor(len(texts)) as pool:
                list(pool.map(fleet.chat, [fleet.router] * len(texts), texts))
            return fleet.restored([victim])["disk"]

        wait_until(has_restored, harness.TIMEOUT)
