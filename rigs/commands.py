"""Runs the operator's commands beside a server of the harness."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from rigs.harness import Server
from vllm_ascend_cache.tools.main import main


def run_in_process(*arguments: object) -> int:
    """The exit status. The variables that the command sets for itself must not reach later tests' engines."""
    with mock.patch.dict(os.environ):
        return main(list(map(str, arguments)))


def _run(*arguments: object) -> tuple[int, dict[str, Any]]:
    done = subprocess.run(["vllm-ascend-cache", *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def warm(server: Server, directory: Path, bodies: list[dict[str, Any]], *flags: str) -> dict[str, Any]:
    """The summary of a run that must succeed."""
    path = directory / "requests.jsonl"
    path.write_text("\n".join(map(json.dumps, bodies)))
    status, summary = _run("warm", path, "--url", server.client.base_url, *flags)
    assert status == 0, summary
    return summary


def check(server: Server) -> tuple[int, dict[str, dict[str, Any]]]:
    """The exit status, and the report's entries by their check."""
    status, report = _run("check", server.client.base_url)
    return status, {one["check"]: one for one in report["checks"]}


def clear(place: object, *flags: str) -> int:
    """How many entries it removed."""
    status, summary = _run("store", "clear", place, *flags)
    assert status == 0, summary
    return int(summary["entries"])


class UploadFault:
    """Makes the stand-in corrupt the blocks that a server restores. The server needs `env`."""

    def __init__(self, directory: Path) -> None:
        self._switch = directory / "corrupt"
        self.env = {"NPU_STANDIN_CORRUPT_UPLOADS": str(self._switch)}

    @contextmanager
    def zeroing(self, start: int, size: int) -> Iterator[None]:
        """Those bytes of each copy. One copy takes neighbouring blocks to one tensor."""
        self._switch.write_text(f"{start} {size}")
        try:
            yield
        finally:
            self._switch.unlink()
