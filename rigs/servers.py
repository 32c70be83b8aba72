"""Real Valkey or Redis servers on loopback. `make test` installs one; see scripts/install-servers."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import valkey

from rigs.waiting import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Valkey:
    def __init__(self, directory, *flags, port=None, is_sentinel=False):
        self.port = port or free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.client = valkey.Valkey("127.0.0.1", self.port, socket_timeout=10)
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        assert program, "these tests need valkey-server or redis-server on PATH, which `make test` sees to"
        directory.mkdir(parents=True, exist_ok=True)
        fixed = ["--bind", "127.0.0.1", "--port", self.port, "--dir", directory, "--save", "", "--logfile", "log"]
        if is_sentinel:
            (directory / "sentinel.conf").touch()
            fixed = [directory / "sentinel.conf", "--sentinel", *fixed]
        self._command = [program, *map(str, (*fixed, *flags))]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command)
        wait_until(self._listens)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._process.pid, signal.SIGCONT)

    def blocks(self):
        return self.client.keys("vllm-ascend-cache:v1:block:*")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _listens(self):
        assert self._process.poll() is None, f"{self._command} ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


@contextmanager
def cluster(directory):
    """Three primaries."""
    with ExitStack() as stack:
        bus_ports = [free_port() for _ in range(3)]
        flags = ["--cluster-enabled", "yes", "--cluster-node-timeout", "1000", "--cluster-port"]
        nodes = [stack.enter_context(Valkey(directory / str(port), *flags, port)) for port in bus_ports]
        for index, node in enumerate(nodes):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 16384 * index // 3, 16384 * (index + 1) // 3 - 1)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        wait_until(lambda: is_healthy(nodes))
        yield nodes


def is_healthy(nodes):
    return all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes)
