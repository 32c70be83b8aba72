"""The commands that `serve` would run, and what it refuses before it starts anything."""

import os
import shlex
import socket

import pytest

from rigs import hosts
from rigs.commands import run_in_process
from vllm_ascend_cache.common import host_memory


@pytest.fixture(autouse=True)
def on_a_made_up_host(tmp_path, monkeypatch):
    for name, value in hosts.with_a_fake_vllm(tmp_path, num_chips=4).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(host_memory, "available", lambda: (64 << 30, "of RAM is free"))


@pytest.fixture
def dry_run(capsys):
    def run(flags):
        assert run_in_process("serve", "a model", "--dry-run", *shlex.split(flags)) == 0
        out, err = capsys.readouterr()
        assert "hunter2" not in out + err
        return [" ".join(words) for line in out.splitlines() if (words := shlex.split(line, comments=True))]

    return run


def test_one_replica_listens_on_loopback_with_the_dense_recipe_and_no_tier_of_the_commands(dry_run):
    (command,) = dry_run("")
    assert command.startswith("ASCEND_RT_VISIBLE_DEVICES=0 vllm serve a model --host 127.0.0.1 --port 8000 ")
    assert "--max-model-len 16384" in command and "offloading" not in command and "VLLM_ASCEND_CACHE" not in command


def test_replicas_get_their_own_chips_and_ports_and_stay_on_loopback(dry_run, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3, 2,1,0")
    *replicas, router = dry_run("--replicas 2 --recipe moe --host 0.0.0.0 --port 9000 --served-model-name one two")
    for command, chips, port in zip(replicas, ["3,2", "1,0"], [9100, 9101], strict=True):
        for part in (
            f"DEVICES={chips} ",
            f"--host 127.0.0.1 --port {port} ",
            "--tensor-parallel-size 2",
            f":{port + 100}",
        ):
            assert part in command
    assert "--kv-event-model one " in router and "0.0.0.0" not in router


@pytest.mark.parametrize("flags", ["--chips 4", "-tp 4", "--tensor_parallel_size=4", "--chips 4 -pp 2", "-tp 2 -pp 2"])
def test_a_replicas_chips_follow_from_either_flag(dry_run, flags):
    (command,) = dry_run(flags)
    assert "DEVICES=0,1,2,3 " in command and '"cudagraph_capture_sizes": [1, 16]' in command
    assert ("--tensor-parallel-size 2" in command) == (flags == "--chips 4 -pp 2")


def test_the_users_flags_and_file_replace_the_recipes(dry_run, tmp_path):
    (config := tmp_path / "vllm.yaml").write_bytes(b"\xef\xbb\xbfmax_num_seqs: 3\r\nport: 9000\r\napi-key: hunter2\r\n")
    flags = f"--max_model_len=-1 --no-enable-prefix-caching --kv-offloading-size 2 --config {config}"
    (command,) = dry_run(flags)
    assert command.endswith(flags) and "--port 9100" in command
    assert not any(flag in command for flag in ("--max-model-len", "--enable-prefix-caching", "--max-num-seqs"))


@pytest.mark.parametrize("flags", ["--api-key hunter2", "--api_key=hunter2", "--hf-token hunter2 --replicas 2"])
def test_no_secret_is_printed(dry_run, flags):
    assert "***" in dry_run(flags)[0]


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ("--replicas 3 --chips 2", {}, "need 6, and this host has 4"),
        ("--replicas 3", {"ASCEND_RT_VISIBLE_DEVICES": "0,1"}, "need 3, and ASCEND_RT_VISIBLE_DEVICES names 2"),
        ("", {"ASCEND_RT_VISIBLE_DEVICES": "7"}, "names chip 7"),
        ("--replicas 2", {"ASCEND_RT_VISIBLE_DEVICES": "1,1"}, "different numbers"),
        ("--chips 2 -tp 4", {}, "--chips is 2, but vLLM's parallel sizes take 4"),
        ("--replicas 4 --kv-offloading-size 16", {}, "--kv-offloading-size 16 for each of 4 replica(s) needs 64"),
        ("--kv-offloading-size lots", {}, "takes one number"),
        ("--kv-offloading-size inf", {}, "not a number of GiB"),
        ("--replicas 2 --kv-events-config {}", {}, "whose events go to the router"),
        ("--replicas 2 --ssl-ca-certs a", {}, "--ssl-ca-certs cannot be used"),
        ("--replicas 2 --port 65500", {}, "too high"),
        ("--api-key ''", {}, "is empty"),
        ("--config absent.yaml", {}, "No such file"),
        ("another", {}, "MODEL must come before"),
        ("", {"VLLM_ASCEND_CACHE_DISK_DIR": "kv"}, "needs VLLM_ASCEND_CACHE_DISK_SIZE"),
        ("--replicas 2", {"PATH": os.devnull}, "pip install vllm-router"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(flags, env, cause, monkeypatch, capsys):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert run_in_process("serve", "model", "--port", hosts.free_ports(4), *shlex.split(flags)) == 2
    out, err = capsys.readouterr()
    assert cause in err and not out


@pytest.mark.parametrize("offset", [0, 97, 98, 99, 101, 201])
def test_a_port_in_use_is_named(offset, capsys):
    with socket.create_server(("127.0.0.1", (port := hosts.free_ports(2)) + offset)):
        assert run_in_process("serve", "model", "--replicas", 2, "--port", port) == 2
    assert f"port {port + offset} of 127.0.0.1: Address already in use" in capsys.readouterr().err
