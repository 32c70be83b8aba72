"""The commands that a new user runs first."""

import json
import os
import subprocess
import sys

import pytest

from rigs import harness, recipes, servers
from rigs.harness import EXAMPLES, LINE


@pytest.fixture
def configured(tmp_path):
    """Runs the command with a disk, and a store that has a password."""
    with servers.Valkey(tmp_path / "valkey", "--requirepass", "hunter2") as store:
        env = {
            "DISK_DIR": str(tmp_path / "disk"),
            "DISK_SIZE": "100MB",
            "STORE_URL": store.url.replace("//", "//:hunter2@"),
        }
        env = os.environ | {f"VLLM_ASCEND_CACHE_{name}": value for name, value in env.items()}

        def run(arguments, **more):
            command = ["vllm-ascend-cache", *arguments.split()]
            done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env | more)
            assert "hunter2" not in done.stdout + done.stderr
            return done

        yield run


@harness.full_except_on("0.30")
def test_the_doctor_passes_a_working_installation(configured):
    done = configured("doctor --json")
    findings = {one["check"]: one for one in json.loads(done.stdout)}
    assert done.returncode == 0, done.stdout
    checks = (
        "versions",
        "entry point",
        "settings",
        "disk",
        "loading",
        "device",
        "operators",
        "sampler",
        "block copies",
    )
    assert {findings[check]["status"] for check in checks} == {"ok"} and "maxmemory" in findings["store"]["advice"]
    assert all(
        name in findings["operators"]["detail"] for name in ("sort", "softmax", "gather", "argmax", "bitwise_and")
    )


@pytest.mark.full
def test_the_doctor_says_what_to_do_when_vllm_would_not_load_us(configured):
    done = configured("doctor", VLLM_PLUGINS="ascend", VLLM_ASCEND_CACHE_DECODE_RESERV="1")
    assert done.returncode == 1 and "use VLLM_PLUGINS=ascend,ascend_cache" in done.stdout
    assert "did not call our entry point" in done.stdout and "Did you mean" in done.stdout


@harness.full_except_on("0.23")
def test_bench_times_each_part_beside_stock(configured, tmp_path):
    done = configured("bench --vocab 5000 --batch 2 --blocks 2 --repeats 1 --json")
    assert done.returncode == 0, done.stderr
    cells, copies, tiers = (
        [one for one in json.loads(done.stdout) if one["subject"] == name] for name in ("sampler", "copies", "tiers")
    )
    assert len(copies) == 5 and all("310P" in row["device"] and row["baseline_gb_per_s"] > 0 for row in copies)
    assert len(tiers) == 2 and all(row["ours_gb_per_s"] > 0 for row in copies + tiers)
    assert not list((tmp_path / "disk").iterdir())
    assert len({(cell["logits"], cell["filters"]) for cell in cells}) == 6
    assert all(cell["line"] == LINE and "310P" in cell["device"] for cell in cells)
    assert all(cell["ours_ms"] > 0 and cell["stock_ms"] > 0 for cell in cells)


@pytest.mark.full
def test_bench_sampler_names_a_model_that_it_cannot_run(tmp_path):
    done = subprocess.run(
        ["vllm-ascend-cache", "bench", "sampler", "--model", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 1 and "cannot run --model" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.full
@pytest.mark.line("0.23")
def test_the_demo_shows_more_answers_reproduced_with_the_plugin():
    demo = EXAMPLES / "demo.py"
    report = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True).stdout
    assert "512 of them came from the disk" in report and "The answer is the same." in report
    stock, ours = (int(line.split()[0]) for line in report.splitlines() if line.endswith("are reproduced."))
    assert stock < ours


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_recipes_flags_start_a_server_with_nothing_idle(request, kind, tmp_path):
    model = request.getfixturevalue(f"{kind}_model")
    options = dict(kv_offloading_size=0.1, skip_tokenizer_init=kind == "dense", enforce_eager=False)
    with harness.server(model, tmp_path, harness.FORK, recipes.flags(kind), **options) as server:
        assert server.complete(prompt=[1, 2, 3], max_tokens=3, ignore_eos=True)["finish_reason"] == "length"
        assert "KV tiers (host). Idle: nothing." in server.log()
