"""Each way of installing adds this package to the image, and nothing else."""

import json
import shutil

import pytest

from rigs import harness, installing
from rigs.installing import run

pytestmark = pytest.mark.line("0.23")


def install_alone(kind, tmp_path):
    """Returns the image's Python, and the options to run it with."""
    python, env = installing.image(tmp_path / "image")
    options, (packages,) = dict(env=env, cwd=tmp_path), tmp_path.glob("image/lib/*/site-packages")
    report = json.loads(run("pip", "install", "-q", "--report", "-", installing.package(kind, tmp_path), **options))
    assert [one["metadata"]["name"].replace("_", "-") for one in report["install"]] == ["vllm-ascend-cache"]
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"image.pth", "vllm_ascend_cache"}
    assert "store" in run(python.with_name("vllm-ascend-cache"), "--help", **options)
    return python, options


def test_a_wheel_installs_alone(tmp_path):
    python, options = install_alone("wheel", tmp_path)
    assert "vllm-ascend-cache" in run(python.with_name("vllm-ascend-cache"), "--version", **options)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_alone_and_runs_the_offline_example(kind, tmp_path):
    python, options = install_alone(kind, tmp_path)
    printed = run(python, shutil.copy(harness.EXAMPLES / "offline.py", tmp_path), **options)
    assert "Active: sampler; decode reserve; retention (default); KV tiers (host)" in printed
    assert "The host tier gave 128 tokens." in printed
