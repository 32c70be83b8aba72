"""One process that is kept running: a replica, or the router."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import IO

import aiohttp
import psutil

from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.tools.serve.checks import program
from vllm_ascend_cache.tools.serve.plan import Command

POLL_SECONDS = 0.2
_HEALTH_SECONDS = 1
_FIRST_DELAY, _LONGEST_DELAY = 1, 60
# After serving for this long, it is restarted with the first delay again.
_STABLE_SECONDS = 300
_PROGRESS_SECONDS = 30
_PR_SET_PDEATHSIG = 1


def say(line: str) -> None:
    """The server goes on if its terminal or its pipe has gone."""
    with suppress(OSError):
        print(line, flush=True)


class Service:
    def __init__(
        self, name: str, url: str, command: Callable[[], Awaitable[Command]], most_bytes: int | None = None
    ) -> None:
        """`command` may wait for what the process needs. One that grows beyond `most_bytes` is restarted."""
        self.name, self.url = name, url
        self.is_ready = self.has_been_ready = self.has_failed = False
        self._command, self._most_bytes = command, most_bytes
        self._process: subprocess.Popen[bytes] | None = None
        self._copier: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def keep_running(self, session: aiohttp.ClientSession) -> None:
        """Until it is cancelled, which leaves the process as it is."""
        delay = _FIRST_DELAY
        while True:
            try:
                process = self._start(await self._command())
            except OSError as error:
                seconds_served, ending = 0.0, f"could not be started: {error}"
            else:
                seconds_served = await self._watch(process, session)
                status = process.returncode
                ending = f"ended with status {status}" if status >= 0 else f"was ended by signal {-status}"
            self.is_ready = False
            await self.kill()
            self.has_failed = True
            delay = _FIRST_DELAY if seconds_served > _STABLE_SECONDS else delay
            say(f"{self.name} {ending}. The next try is in {delay:g} s.")
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    def terminate(self) -> None:
        """Only the server gets the signal. It lets its engine write the queued blocks."""
        self.is_ready = False
        if self._process:
            self._process.terminate()

    async def kill(self) -> None:
        """With all that it has started, since an engine that is left would keep the chip."""
        process, self._process = self._process, None
        if process and self._copier:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.to_thread(process.wait)
            # Its last lines say why it ended.
            await asyncio.to_thread(self._copier.join, 1)

    def _start(self, command: Command) -> "subprocess.Popen[bytes]":
        prctl, (name, *arguments) = ctypes.CDLL(None).prctl, command.arguments
        self._process = process = subprocess.Popen(
            [program(name) or name, *arguments],
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | command.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # It stops even if this process is killed.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
        self._copier = threading.Thread(target=self._copy_log, args=[process.stdout], daemon=True)
        self._copier.start()
        say(f"{self.name} is starting as process {process.pid}.")
        return process

    def _copy_log(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with suppress(OSError):
                    os.write(sys.stderr.fileno(), f"{self.name} | ".encode() + line.rstrip(b"\n") + b"\n")

    async def _watch(self, process: "subprocess.Popen[bytes]", session: aiohttp.ClientSession) -> float:
        """Until it ends. Returns the seconds since it was first ready."""
        started, ready_at, num_reports = time.monotonic(), None, 0
        asking = asyncio.create_task(self._follow_health(session))
        try:
            while process.poll() is None:
                seconds = time.monotonic() - started
                if ready_at is None and self.is_ready:
                    ready_at, self.has_been_ready = time.monotonic(), True
                    say(f"{self.name} is ready after {seconds:.0f} s.")
                elif ready_at is None and seconds // _PROGRESS_SECONDS > num_reports:
                    num_reports += 1
                    say(f"{self.name} is still starting after {seconds:.0f} s.")
                self._limit_memory(process)
                await asyncio.sleep(POLL_SECONDS)
        finally:
            asking.cancel()
        return time.monotonic() - ready_at if ready_at else 0

    async def _follow_health(self, session: aiohttp.ClientSession) -> None:
        while True:
            try:
                # A server that is only busy answers late, and keeps its state meanwhile.
                async with session.get(f"{self.url}/health", ssl=False, timeout=aiohttp.ClientTimeout(30)) as answer:
                    self.is_ready = answer.ok
            except (aiohttp.ClientError, asyncio.TimeoutError):
                self.is_ready = False
            await asyncio.sleep(_HEALTH_SECONDS if self.is_ready else POLL_SECONDS)

    def _limit_memory(self, process: "subprocess.Popen[bytes]") -> None:
        with suppress(psutil.Error):
            if self._most_bytes and self.is_ready and psutil.Process(process.pid).memory_info().rss > self._most_bytes:
                say(f"{self.name} has grown beyond {gib(self._most_bytes)}, and is restarted.")
                self.is_ready = False
                process.kill()
