"""`vllm-ascend-cache serve` in a process of its own."""

import os
import random
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from rigs.waiting import wait_until

TIMEOUT = 900
COMMAND = [sys.executable, "-m", "vllm_ascend_cache.tools.main"]


def free_ports(num_replicas):
    """A host's port, with free ones where the command puts the others. The system hands out none of these."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        offsets = [0, 97, 98, 99, *(first + number for first in (100, 200) for number in range(num_replicas))]
        with suppress(OSError), ExitStack() as stack:
            for offset in offsets:
                stack.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port


def with_a_fake_vllm(directory, num_chips=8):
    """Variables under which the command finds `fake_vllm.py`, and counts its chips at once."""
    (fakes := directory / "fakes").mkdir()
    (fakes / "vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("fake_vllm.py")} "$@"\n')
    (fakes / "vllm").chmod(0o700)
    (fakes / "torch.py").touch()
    (fakes / "torch_npu.py").write_text(f"class npu:\n    device_count = lambda: {num_chips}\n")
    paths = {name: f"{fakes}:{os.getenv(name, '')}" for name in ("PATH", "PYTHONPATH")}
    return paths | {"FAKE_VLLM_DIRECTORY": str(directory)}


class Host:
    def __init__(self, port, num_replicas, process, log, key):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.replicas = [f"http://127.0.0.1:{port + 100 + number}" for number in range(num_replicas)]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT, trust_env=False, limits=limits)
        self.process, self._log = process, log

    def log(self):
        return self._log.read_text()

    def await_line(self, text, times=1):
        def has_come():
            assert self.process.poll() is None or text in self.log(), self.log()[-8000:]
            return self.log().count(text) >= times

        wait_until(has_come, TIMEOUT)

    def pid_of(self, name):
        return int(re.findall(rf"{name} is starting as process (\d+)", self.log())[-1])


@contextmanager
def started(model, directory, num_replicas, flags=(), env=None, key=None):
    port, log = free_ports(num_replicas), directory / "serve.log"
    command = [*COMMAND, "serve", model, "--replicas", num_replicas, "--port", port, *flags]
    env = os.environ | (env or {}) | ({"VLLM_API_KEY": key} if key else {})
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=file, stderr=file)
    try:
        with (host := Host(port, num_replicas, process, log, key)).client:
            yield host
    finally:
        process.terminate()
        process.wait(TIMEOUT)


@contextmanager
def serving(*args, **kwargs):
    with started(*args, **kwargs) as host:
        host.await_line("Serving")
        yield host
