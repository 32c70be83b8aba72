#!/usr/bin/env python3
"""Starts replicas of a model on this host, with one disk tier between them and vllm-router in front.

It restarts a replica that dies, and stops them all on Ctrl-C. Flags that it does not know go to each `vllm serve`.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

HERE = Path(__file__).resolve().parent
# A replica takes up to 60 s to write its queued blocks.
SECONDS_TO_STOP = 90


class Service:
    def __init__(self, name: str, port: int, command: list[str], env: dict[str, str], logs: Path) -> None:
        self.name, self.url, self.log = name, f"http://127.0.0.1:{port}", logs / f"{name}.log"
        self._command, self._env = command, env
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=log, start_new_session=True
            )
        self.is_ready = False
        print(f"{self.name} is starting as process {self.process.pid}. Its log is {self.log}.", flush=True)

    def check(self) -> None:
        if self.process.poll() is not None:
            self.kill()
            if not self.is_ready:
                sys.exit(f"{self.name} could not start:\n{self.log.read_text(errors='replace')[-4000:]}")
            self.start()
        elif not self.is_ready:
            with suppress(httpx.TransportError):
                self.is_ready = httpx.get(f"{self.url}/health", trust_env=False).is_success
            if self.is_ready:
                print(f"{self.name} is ready at {self.url}.", flush=True)

    def kill(self) -> None:
        """Its engine too, which would keep the chip."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=2, choices=range(1, 17), metavar="N", help="default: 2")
    parser.add_argument("--chips", type=int, default=1, help="that the recipe takes for each replica; default: 1")
    parser.add_argument("--recipe", default="dense", help="of examples/serve.sh; default: dense")
    parser.add_argument("--host-gib", default="16", help="each replica's host tier; default: 16")
    parser.add_argument("--directory", type=Path, default=Path("replicas"), help="for the disk tier and the logs")
    parser.add_argument("--disk-size", default="100GiB", help="default: 100GiB")
    parser.add_argument("--port", type=int, default=8000, help="the router's; the replicas' are 100 and 200 higher")
    arguments, flags = parser.parse_known_args()
    if not shutil.which("vllm-router"):
        parser.error("vllm-router is not on PATH. Install it with: pip install vllm-router==0.1.17")
    return arguments, flags


def main() -> None:
    arguments, flags = parse()
    port, directory = arguments.port, arguments.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    settings = dict(REPLICAS=arguments.replicas, RECIPE=arguments.recipe, MODEL=arguments.model)
    settings.update(ROUTER_PORT=port, ROUTER_METRICS_PORT=port + 99, FIRST_PORT=port + 100, FIRST_EVENT_PORT=port + 200)
    settings.update(HOST_GIB=arguments.host_gib, VLLM_ASCEND_CACHE_DISK_DIR=directory / "disk")
    settings.update(VLLM_ASCEND_CACHE_DISK_SIZE=arguments.disk_size)
    env = os.environ | {name: str(value) for name, value in settings.items()}

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    services: list[Service] = []
    try:
        for number in range(arguments.replicas):
            chips = ",".join(str(number * arguments.chips + chip) for chip in range(arguments.chips))
            command, own = [str(HERE / "replica.sh"), str(number), *flags], {"ASCEND_RT_VISIBLE_DEVICES": chips}
            services.append(Service(f"replica-{number}", port + 100 + number, command, env | own, directory))
        while True:
            for service in services:
                service.check()
            if len(services) == arguments.replicas and all(service.is_ready for service in services):
                services.append(Service("router", port, [sys.executable, str(HERE / "router.py")], env, directory))
            time.sleep(0.5)
    except KeyboardInterrupt:
        print("Stopping.", flush=True)
    finally:
        deadline = time.monotonic() + SECONDS_TO_STOP
        for service in services:
            service.process.terminate()
        for service in services:
            with suppress(subprocess.TimeoutExpired):
                service.process.wait(max(0, deadline - time.monotonic()))
            service.kill()


if __name__ == "__main__":
    main()
