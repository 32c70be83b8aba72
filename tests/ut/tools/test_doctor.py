"""The doctor where things are missing or broken. tests/e2e runs it on a working installation."""

import json
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import psutil
import pytest

from vllm_ascend_cache import __version__
from vllm_ascend_cache.tools.doctor import command
from vllm_ascend_cache.tools.main import main


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Where vLLM is not installed. Returns the exit status, and the findings by their check."""
    real = metadata.version

    def version(name):
        if name in ("vllm", "vllm-ascend"):
            raise metadata.PackageNotFoundError(name)
        return real(name)

    monkeypatch.setattr(metadata, "version", version)

    def run(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"VLLM_ASCEND_CACHE_{name}", str(value))
        status = main(["doctor", "--json"])
        findings = json.loads(capsys.readouterr().out)
        assert all(one["advice"] for one in findings if one["status"] in ("failed", "warning"))
        return status, {one["check"]: one for one in findings}

    return run


def test_without_vllm_it_says_so_and_checks_the_rest(doctor):
    status, found = doctor()
    assert status == 1 and "vllm is not installed" in found["versions"]["detail"]
    assert [found[check]["status"] for check in ("versions", "RAM", "device")] == ["failed", "ok", "skipped"]


@pytest.mark.parametrize(
    ("settings", "check", "status"),
    [
        (dict(DECODE_RESERVE="lots"), "settings", "failed"),
        (dict(ENABLE=0), "settings", "failed"),
        (dict(DISK_SIZES="1GB"), "settings", "warning"),
        (dict(DISK_DIR="/dev/null/cache", DISK_SIZE="1GB"), "disk", "failed"),
        (dict(STORE_URL="http://:hunter2@127.0.0.1"), "store", "failed"),
        (dict(TRACE_FILE="/proc/trace.jsonl"), "trace file", "failed"),
        (dict(TRACE_FILE="/no/such/directory/trace.jsonl"), "trace file", "failed"),
    ],
)
def test_each_mistake_is_found_and_no_secret_is_shown(doctor, settings, check, status):
    _, found = doctor(**settings)
    assert found[check]["status"] == status and "hunter2" not in str(found)


def test_a_trace_file_is_checked_and_left_as_it_was(doctor, tmp_path):
    assert doctor(TRACE_FILE=tmp_path / "trace.jsonl")[1]["trace file"]["status"] == "ok"
    assert not list(tmp_path.iterdir())
    assert doctor(TRACE_FILE=tmp_path)[1]["trace file"]["status"] == "failed"


def test_the_command_tells_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"vllm-ascend-cache {__version__}\n"


def test_a_budget_beyond_the_disk_is_a_warning(doctor, tmp_path):
    assert doctor(DISK_DIR=tmp_path, DISK_SIZE="900PB")[1]["disk"]["status"] == "warning"


def test_an_nfs_mount_that_caches_failed_lookups_is_a_warning(doctor, tmp_path, monkeypatch):
    assert doctor(DISK_DIR=tmp_path, DISK_SIZE="1MB")[1]["disk"]["status"] == "ok"
    mount = SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4", opts="rw,vers=4.2,local_lock=none")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    found = doctor()[1]["disk"]
    assert found["status"] == "warning"
    assert "lookupcache=positive" in found["advice"]


def test_a_device_check_that_crashes_is_reported(monkeypatch):
    real = subprocess.run
    crash = 'import os, sys; print(\'["loading", "ok", ""]\', file=open(sys.argv[1], \'w\'), flush=True); os._exit(9)'
    monkeypatch.setattr(
        subprocess, "run", lambda words, **options: real([sys.executable, "-c", crash, words[-1]], **options)
    )
    findings = list(command._in_another_process())
    assert [one.status for one in findings] == ["ok", "failed", "skipped", "skipped", "skipped"]
    assert "status 9" in findings[1].detail
