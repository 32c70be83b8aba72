"""Real replicas that are killed under `serve`."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rigs import harness, replicas
from rigs.waiting import wait_until

CONCURRENCY = 6
LOAD = f"""--backend openai-chat --endpoint /v1/chat/completions --dataset-name random --random-input-len 150
--random-output-len 16 --num-prompts 450 --request-rate 3 --max-concurrency {CONCURRENCY} --ignore-eos --disable-tqdm
--save-result --save-detailed --result-filename load.json"""


@pytest.mark.full
@pytest.mark.parametrize("recipe", replicas.DEVICE_BLOCKS)
def test_follow_ups_go_to_their_replica_and_a_restarted_one_hits_the_disk(recipe, tmp_path):
    texts = replicas.first_turns(0, 12)
    with replicas.fleet(recipe, tmp_path) as fleet:
        turns = fleet.converse(texts, lambda _: fleet.host.url, num_turns=2)
        assert sum(turn.found_its_prefix for turn in turns) >= 0.9 * len(turns), turns
        assert sum(turn.restored["host"] == turn.num_cached > 0 for turn in turns) >= len(turns) / 4, turns
        assert all(map(fleet.num_answered, fleet.replicas))

        victim = fleet.replicas[1]
        os.kill(fleet.host.pid_of("replica-1"), signal.SIGKILL)
        assert all(fleet.chat(fleet.host.url, text)[1] for text in texts[:2])
        fleet.host.await_line("replica-1 is ready", times=2)

        def has_restored():
            with ThreadPoolExecutor(len(texts)) as pool:
                list(pool.map(fleet.chat, [fleet.host.url] * len(texts), texts))
            return fleet.restored([victim])["disk"]

        wait_until(has_restored, harness.TIMEOUT)


@pytest.mark.full
def test_under_load_only_the_requests_in_flight_on_a_killed_replica_fail(tmp_path):
    with replicas.fleet("vision", tmp_path, num_replicas=2, key="hunter2") as fleet:
        host, env = fleet.host, os.environ | {"OPENAI_API_KEY": "hunter2"}
        command = ["vllm", "bench", "serve", "--model", fleet.model, "--base-url", host.url, *LOAD.split()]
        with (tmp_path / "load.log").open("w") as log:
            load = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=log, stderr=log)

        def answers_more(number):
            wanted = fleet.num_answered(fleet.replicas[number]) + 3
            wait_until(lambda: time.sleep(0.2) or fleet.num_answered(fleet.replicas[number]) >= wanted, 120)

        try:
            answers_more(0)
            answers_more(1)
            body = dict(prompt="Hello", max_tokens=900, ignore_eos=True, stream=True)
            with host.client.stream("POST", "/replicas/0/v1/completions", json=body):
                os.kill(host.pid_of("replica-0"), signal.SIGKILL)
            # As `vllm bench serve` reads it. On Linux, all processes share this clock.
            killed_at = time.perf_counter()
            host.await_line("replica-0 is starting", times=2)
            answers_more(1)
            assert host.log().count("replica-0 is ready") == 1
            os.kill(host.pid_of("replica-0"), signal.SIGKILL)
            host.await_line("replica-0 is ready", times=2)
            answers_more(0)
            os.kill(host.pid_of("router"), signal.SIGKILL)
            host.await_line("router is ready", times=2)
            answers_more(0)
            assert load.wait(harness.TIMEOUT) == 0, (tmp_path / "load.log").read_text()
        finally:
            load.kill()
    result = json.loads((tmp_path / "load.json").read_text())
    failed = [started for started, error in zip(result["start_times"], result["errors"], strict=True) if error]
    print(f"{result['completed']} requests were answered, and {len(failed)} failed.")
    assert len(failed) == result["failed"] <= CONCURRENCY
    assert all(started <= killed_at for started in failed)
