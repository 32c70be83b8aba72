"""Each way of installing, into an environment that stands for the image: it has vLLM, and no checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from rigs import harness

pytestmark = pytest.mark.line("0.23")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with what a clone has."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(harness.ROOT / name, directory)
    for name in ("vllm_ascend_cache", "simulator", "rigs", "tests"):
        shutil.copytree(harness.ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        run("git", *arguments.split(), cwd=directory)
    return directory


def package(kind, source, python, directory):
    if kind == "git":
        return f"git+{source.as_uri()}"
    build = f"from setuptools import build_meta; build_meta.build_{kind}({str(directory / 'dist')!r})"
    run(python, "-c", build, cwd=shutil.copytree(source, directory / "build"))
    (built,) = (directory / "dist").iterdir()
    return built


def install_alone(kind, source, tmp_path):
    """Returns the image's Python, and the options to run it with."""
    venv.create(image := tmp_path / "image")
    (packages,), python = image.glob("lib/*/site-packages"), image / "bin" / "python"
    (packages / "image.pth").write_text("\n".join(site.getsitepackages()))
    # The stand-in for torch_npu stays, if there is one.
    paths = [path for path in os.getenv("PYTHONPATH", "").split(":") if Path(path).name == "standin"]
    options = dict(env=os.environ | {"PYTHONPATH": ":".join(paths)}, cwd=tmp_path)

    wanted = package(kind, source, sys.executable, tmp_path)
    report = json.loads(run(python, "-m", "pip", "install", "-q", "--report", "-", wanted, **options))
    assert [one["metadata"]["name"].replace("_", "-") for one in report["install"]] == ["vllm-ascend-cache"]
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"image.pth", "vllm_ascend_cache"}
    assert "store" in run(image / "bin" / "vllm-ascend-cache", "--help", **options)

    return python, options


def test_a_wheel_installs_alone(source, tmp_path):
    python, options = install_alone("wheel", source, tmp_path)
    assert "vllm-ascend-cache" in run(python.with_name("vllm-ascend-cache"), "--version", **options)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_alone_and_runs_the_offline_example(kind, source, tmp_path):
    python, options = install_alone(kind, source, tmp_path)
    printed = run(python, shutil.copy(harness.EXAMPLES / "offline.py", tmp_path), **options)
    assert "Active: sampler; decode reserve; retention (default); KV tiers (host)" in printed
    assert "The host tier gave 128 tokens." in printed
