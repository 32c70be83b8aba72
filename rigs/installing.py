"""Packages of this checkout, and an environment that stands for the image: it has vLLM, and no checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from rigs import harness


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def clone(directory):
    """A repository with what a clone has."""
    directory.mkdir()
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(harness.ROOT / name, directory)
    for name in ("vllm_ascend_cache", "simulator", "rigs", "tests"):
        shutil.copytree(harness.ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        run("git", *arguments.split(), cwd=directory)
    return directory


def package(kind, directory):
    source = clone(directory / "source")
    if kind == "git":
        return f"git+{source.as_uri()}"
    build = f"from setuptools import build_meta; build_meta.build_{kind}({str(directory / 'dist')!r})"
    run(sys.executable, "-c", build, cwd=source)
    (built,) = (directory / "dist").iterdir()
    return built


def image(directory):
    """Returns its Python, and the variables to run that with."""
    venv.create(directory)
    (packages,), python = directory.glob("lib/*/site-packages"), directory / "bin" / "python"
    (packages / "image.pth").write_text("\n".join(site.getsitepackages()))
    for name, module in {"pip": "pip", "vllm": "vllm.entrypoints.cli.main"}.items():
        python.with_name(name).write_text(f'#!/bin/sh\nexec {python} -m {module} "$@"\n')
        python.with_name(name).chmod(0o700)
    # The stand-in for torch_npu stays, if there is one.
    paths = [path for path in os.getenv("PYTHONPATH", "").split(":") if Path(path).name == "standin"]
    return python, os.environ | {"PYTHONPATH": ":".join(paths), "PATH": f"{python.parent}:{os.environ['PATH']}"}
