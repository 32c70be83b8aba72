"""Runs a plan: starts everything, reports on it, and stops it at a signal."""

import asyncio
import signal
import ssl
import time
from contextlib import AsyncExitStack
from functools import partial

import aiohttp
from aiohttp import web

from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.tools.options import Refusal
from vllm_ascend_cache.tools.serve import metrics
from vllm_ascend_cache.tools.serve.forwarding import new_session
from vllm_ascend_cache.tools.serve.front import Front, key_headers
from vllm_ascend_cache.tools.serve.plan import LOOPBACK, Command, Plan
from vllm_ascend_cache.tools.serve.routing import Routing
from vllm_ascend_cache.tools.serve.service import POLL_SECONDS, Service, say

# A replica takes up to 60 s to write its queued blocks. Compose and systemd wait for 90.
_SECONDS_TO_STOP = 85


class Host:
    def __init__(self, plan: Plan, router_bytes: int) -> None:
        self._plan = plan
        self._replicas = [
            Service(f"replica-{number}", plan.replica_url(number), partial(self._replica_command, number))
            for number in range(plan.num_replicas)
        ]
        self._router = Service("router", plan.router_url, self._router_command, router_bytes)
        self._services = [*self._replicas, self._router] if plan.has_router else self._replicas
        self._num_signals = 0

    async def run(self) -> bool:
        """Until a signal comes. False if no replica could start."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # As under nohup.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, self._count_signal)
        async with AsyncExitStack() as stack:
            self._session: aiohttp.ClientSession = await stack.enter_async_context(new_session())
            await self._listen(stack)
            say(self._overview())
            tasks = [asyncio.create_task(service.keep_running(self._session)) for service in self._services]
            try:
                return await self._serve(tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                await self._stop()

    async def _replica_command(self, number: int) -> Command:
        return self._plan.replica(number)

    async def _router_command(self) -> Command:
        return self._plan.router(await metrics.block_size(self._replicas, self._session))

    def _count_signal(self) -> None:
        self._num_signals += 1

    async def _listen(self, stack: AsyncExitStack) -> None:
        async def listen(app: web.Application, host: str, port: int, context: ssl.SSLContext | None = None) -> None:
            runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, host, port, ssl_context=context, backlog=2048).start()

        plan, routing = self._plan, None
        if plan.has_router:
            routing = Routing(self._router, self._replicas, self._session, key_headers(plan.keys))
            await listen(routing.relay(), LOOPBACK, plan.relay_port)
        if plan.has_front:
            front = Front(self._replicas, routing, plan.keys, self._session)
            await listen(front.application(), plan.host, plan.port, self._tls())

    def _tls(self) -> ssl.SSLContext | None:
        plan = self._plan
        if not (plan.certificate or plan.private_key):
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(plan.certificate or "", plan.private_key)
        except OSError as error:
            raise Refusal(f"--ssl-certfile and --ssl-keyfile cannot be loaded: {error}") from None
        return context

    async def _serve(self, tasks: "list[asyncio.Task[None]]") -> bool:
        url, has_said = self._plan.url, False
        while not self._num_signals:
            # The flags or the model are at fault then, and another try would not help.
            if all(one.has_failed and not one.has_been_ready for one in self._replicas):
                return False
            if not has_said and all(service.has_been_ready for service in self._services):
                has_said = True
                say(f"Serving {self._plan.model} at {url}. To watch: vllm-ascend-cache status {url}")
            for task in (await asyncio.wait(tasks, timeout=POLL_SECONDS))[0]:
                task.result()
        return True

    async def _stop(self) -> None:
        if any(service.is_running for service in self._services):
            say("Stopping. Each replica first writes its queued blocks; a second signal ends that.")
        for replica in self._replicas:
            replica.terminate()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while any(one.is_running for one in self._replicas) and self._num_signals < 2 and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        await asyncio.gather(*(service.kill() for service in self._services))

    def _overview(self) -> str:
        plan, options = self._plan, self._plan.settings
        rows = {"Clients": f"{plan.url}, listening on {plan.host}, {'with a' if plan.keys else 'with no'} key"}
        for number, replica in enumerate(self._replicas):
            rows[replica.name] = f"{replica.url}, on chip(s) {plan.chips_of(number)}"
        if plan.has_router:
            rows["router"] = f"its metrics are at {plan.router_metrics_url}"
        gib = plan.flags.one("kv-offloading-size", float)
        rows["Host tier"] = f"{gib:g} GiB for each replica" if gib else "none; add --kv-offloading-size"
        if not gib and tier_specs.names(options):
            rows["Host tier"] = "only a small one for staging; add --kv-offloading-size"
        if options.disk_dir:
            rows["Disk tier"] = str(options.disk_dir.absolute())
        if options.store_url:
            rows["Store"] = "that of VLLM_ASCEND_CACHE_STORE_URL"
        rows["Logs"] = "on standard error, each line after its process's name"
        return "\n".join(f"{name:<12}{text}" for name, text in rows.items())
