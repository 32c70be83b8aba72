"""The commands that a new user runs first."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.harness import LINE


def test_bench_sampler_times_ours_beside_stock(tmp_path):
    command = ["vllm-ascend-cache", "bench", "sampler", "--vocab", "5000", "--batch", "2", "--repeats", "1", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    cells = json.loads(done.stdout)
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
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    report = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True).stdout
    stock, ours = (int(line.split()[0]) for line in report.splitlines() if line.endswith("are reproduced."))
    assert stock < ours
