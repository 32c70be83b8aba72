"""A stop gets the queued blocks to a disk that takes none until well after the signal."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from rigs import harness, tiny_models
from rigs.servers import free_port
from rigs.stopping import WRITING, accounts, has_ended, stalled, turns_away
from rigs.tiers import BLOCK, disk, entries, prompt
from rigs.waiting import wait_until
from vllm_ascend_cache.kv_offload.scheduler.flush import FLUSH_SECONDS

OPTIONS = dict(skip_tokenizer_init=True, kv_offloading_size=0.05)
# Without the plugin, vLLM kills an engine after 5 s at the most.
PAST_THE_KILL = 7


def case(name, *values):
    return pytest.param(*values, id=name, marks=pytest.mark.full)


def fifty_blocks():
    return [prompt(5 * BLOCK + 1) for _ in range(10)]


def serving(model, directory, env=harness.FORK, **options):
    return harness.server(model, directory, env | disk(directory / "disk"), **OPTIONS | options)


def queue_fifty_blocks(server):
    """The second token's step copies the prompt's last blocks to the host."""
    server.complete(prompt=fifty_blocks(), max_tokens=2, ignore_eos=True)


@contextmanager
def running_request(server, max_tokens):
    """Gives a function that waits for the request's `finish_reason`."""
    body = dict(model=server.model, prompt=[1], max_tokens=max_tokens, ignore_eos=True, stream=True)
    with server.client.stream("POST", "/v1/completions", json=body) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(chunks)
        yield lambda: list(chunks)[-1]["choices"][0]["finish_reason"]


def assert_all_saved(directory, log):
    """A request that was running at the signal may have filled more blocks."""
    num_saved, num_lost, seconds = map(sum, zip(*accounts(log), strict=True))
    assert num_saved == len(entries(directory / "disk")) >= 50
    assert (num_lost, seconds) == (0, 60 * len(accounts(log)))
    assert "force killing remaining process EngineCore" not in log


@pytest.mark.parametrize(
    ("send", "number"),
    [
        case("SIGTERM", os.kill, signal.SIGTERM),
        case("SIGTERM to the group", os.killpg, signal.SIGTERM),
        case("Ctrl-C", os.killpg, signal.SIGINT),
    ],
)
def test_with_default_flags_requests_are_aborted_and_every_block_is_saved(lookup_model, tmp_path, send, number):
    with serving(lookup_model, tmp_path) as server:
        with stalled(tmp_path / "disk"):
            queue_fifty_blocks(server)
            with running_request(server, 1000) as finish_reason:
                send(server.pid, number)
                assert finish_reason() == "abort"
            wait_until(lambda: WRITING in server.log())
            wait_until(lambda: turns_away(server))
            time.sleep(PAST_THE_KILL)
            assert turns_away(server)
            assert not entries(tmp_path / "disk")
        wait_until(lambda: has_ended(server.pid))
    assert_all_saved(tmp_path, server.log())


@pytest.mark.parametrize(
    ("send", "env", "options"),
    [
        case("workers get the signal too", os.killpg, harness.FORK, dict(tensor_parallel_size=2)),
        case("two API servers", os.kill, {}, dict(api_server_count=2)),
        case("a forked coordinator", os.kill, harness.FORK, dict(data_parallel_size=2)),
    ],
)
def test_a_server_of_more_processes_saves_every_block(lookup_model, tmp_path, send, env, options):
    with serving(lookup_model, tmp_path, env, **options) as server:
        with stalled(tmp_path / "disk"):
            queue_fifty_blocks(server)
            # Its steps see the copies to the host through, which need the workers.
            server.complete(prompt=[1], max_tokens=20, ignore_eos=True)
            send(server.pid, signal.SIGTERM)
            wait_until(lambda: WRITING in server.log())
            time.sleep(PAST_THE_KILL)
            assert turns_away(server)
        wait_until(lambda: has_ended(server.pid))
    assert_all_saved(tmp_path, server.log())


@pytest.mark.full
def test_blocks_are_saved_when_the_signal_ends_the_workers_in_mid_step(lookup_model, tmp_path):
    with serving(lookup_model, tmp_path, tensor_parallel_size=2) as server:
        with stalled(tmp_path / "disk"):
            queue_fifty_blocks(server)
            with running_request(server, 1000):
                # The engine then fails before it has seen a signal of its own.
                for process in psutil.Process(server.pid).children(recursive=True):
                    if "Worker" in " ".join(process.cmdline()):
                        process.terminate()
                wait_until(lambda: WRITING in server.log())
            os.killpg(server.pid, signal.SIGTERM)
            time.sleep(PAST_THE_KILL)
            assert turns_away(server)
        wait_until(lambda: has_ended(server.pid))
    assert "EngineCore encountered a fatal error" in server.log()
    assert_all_saved(tmp_path, server.log())


@pytest.mark.full
@pytest.mark.line("0.23", "0.30")
def test_the_supervisor_of_several_servers_waits_too(tmp_path):
    """vLLM has this mode for MoE models only."""
    tiny_models.moe(model := tmp_path / "model")
    options = dict(data_parallel_size=2, data_parallel_size_local=2, data_parallel_multi_port_external_lb=True)
    ports = dict(data_parallel_supervisor_port=free_port(), data_parallel_rpc_port=free_port())
    with serving(model, tmp_path, **ports, **options) as server:
        with stalled(tmp_path / "disk"):
            queue_fifty_blocks(server)
            os.kill(server.pid, signal.SIGTERM)
            wait_until(lambda: WRITING in server.log())
            time.sleep(PAST_THE_KILL)
        wait_until(lambda: has_ended(server.pid))
    assert_all_saved(tmp_path, server.log())


@pytest.mark.full
def test_what_is_lost_after_a_minute_is_logged(lookup_model, tmp_path):
    with serving(lookup_model, tmp_path) as server, stalled(tmp_path / "disk"):
        queue_fifty_blocks(server)
        os.kill(server.pid, signal.SIGTERM)
        wait_until(lambda: has_ended(server.pid), 180)
    assert accounts(server.log()) == [(0, 50, 60)]


@pytest.mark.full
def test_a_positive_timeout_lets_requests_finish_and_bounds_the_flush(lookup_model, tmp_path):
    with serving(lookup_model, tmp_path, shutdown_timeout=15) as server, stalled(tmp_path / "disk"):
        queue_fifty_blocks(server)
        with running_request(server, 100) as finish_reason:
            os.kill(server.pid, signal.SIGTERM)
            assert finish_reason() == "length"
        if harness.LINE != "0.23":
            assert server.complete(prompt=[1], max_tokens=1)["finish_reason"] == "abort"
        wait_until(lambda: has_ended(server.pid))
    assert accounts(server.log()) == [(0, 50, 14.5)]


SCRIPT = """
import json, signal, sys, vllm
# A shell starts a background job with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
model, options, prompts = map(json.loads, sys.argv[1:])
llm = vllm.LLM(model, **options)
print("It has started.", flush=True)
input()
llm.generate([{"prompt_token_ids": one} for one in prompts], vllm.SamplingParams(max_tokens=20, ignore_eos=True))
"""


@contextmanager
def running_script(model, directory, env, ending=""):
    """Gives the process, and a function that reads its log."""
    arguments = map(json.dumps, [str(model), harness.BASE_OPTIONS | OPTIONS, fifty_blocks()])
    command, log = [sys.executable, "-c", SCRIPT + ending, *arguments], directory / "log"
    env = os.environ | harness.FORK | disk(directory / "disk") | env
    with log.open("w") as file:
        streams = dict(stdin=subprocess.PIPE, stdout=file, stderr=file, bufsize=0)
        with subprocess.Popen(command, env=env, start_new_session=True, **streams) as script:
            try:
                yield script, log.read_text
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(script.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("ending", "env"),
    [case("exit", "", {}), case("del", "del llm", {}), case("in-process", "", {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})],
)
def test_a_script_waits_for_its_blocks(lookup_model, tmp_path, ending, env):
    with running_script(lookup_model, tmp_path, env, ending) as (script, log):
        wait_until(lambda: "It has started." in log() or has_ended(script.pid), harness.TIMEOUT)
        with stalled(tmp_path / "disk"):
            script.stdin.write(b"\n")
            wait_until(lambda: WRITING in log())
            time.sleep(PAST_THE_KILL)
        assert script.wait(harness.TIMEOUT) == 0
    assert_all_saved(tmp_path, log())


@pytest.mark.full
@pytest.mark.line("0.35")
def test_nobody_waits_for_an_engine_that_is_still_starting(lookup_model, tmp_path):
    """A frozen engine stands for one that takes long to load its model."""
    with running_script(lookup_model, tmp_path, {}) as (script, log):
        pattern = r"EngineCore pid=(\d+)\).*Initializing a V1 LLM engine"
        wait_until(lambda: re.search(pattern, log()) or has_ended(script.pid), harness.TIMEOUT)
        os.kill(int(re.search(pattern, log())[1]), signal.SIGSTOP)
        script.send_signal(signal.SIGINT)
        # An engine that has started would be given longer than this.
        script.wait(FLUSH_SECONDS)
    assert "force killing remaining process EngineCore" in log()
