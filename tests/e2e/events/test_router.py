"""The real vllm-router, with the flags that `serve` gives it, reads the events of schedulers with a made-up worker."""

import json
import os
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from rigs import recipes
from rigs.harness import LINE
from rigs.hosts import free_ports
from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.waiting import wait_until
from tests.e2e.scheduler.support import prompt

# The setting is needed on 0.23 alone.
OPTIONS = {"event_bind": True, "event_format": "router" if LINE == "0.23" else None}


class Replica(BaseHTTPRequestHandler):
    """Only says who it is. The tests give the schedulers their requests."""

    def do_GET(self):
        self.answer("")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(json.dumps({"port": self.server.server_port}))

    def answer(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def router(port, log):
    """Yields a function that gives the number of the replica to which a prompt is sent."""
    command = recipes.plan("rig", "--replicas", 2, "--port", port).router(str(BLOCK)).arguments
    for number in range(2):
        # Straight to the replicas, since there is no relay here.
        command = [word.replace(f":{port + 97}/{number}", f":{port + 100 + number}") for word in command]
    with log.open("a") as file:
        process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": ""}, stdout=file, stderr=file)

    def route(tokens):
        assert process.poll() is None, log.read_text()
        with suppress(httpx.ConnectError):
            reply = client.post("/v1/completions", json={"model": "rig", "prompt": tokens})
            return reply.raise_for_status().json()["port"] - port - 100

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port + 98}", trust_env=False) as client:
            # With no hit and no load, it takes the same one every time.
            wait_until(lambda: route([1]) is not None)
            yield route
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    "model",
    [dict(lora_config=LoRAConfig(lora_dtype=torch.float16)), dict(layout="hybrid-states-first", num_drafts=2)],
    ids=["dense", "hybrid"],
)
def test_the_router_finds_a_prefix_on_the_device_and_in_the_host_and_is_not_misled(runtime, tmp_path, model):
    port, log, engines = free_ports(2), tmp_path / "router.log", []
    with ExitStack() as stack:
        for number in range(2):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", port + 100 + number), Replica))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            events = {"endpoint": f"tcp://127.0.0.1:{port + 200 + number}"}
            engines.append(SimulatedEngine(runtime, 40, 200, events=events, options=OPTIONS, **model))
            stack.callback(engines[-1].scheduler.shutdown)

        def is_sent_to(number, tokens):
            engines[number].serve([1])
            return route(tokens + prompt(1)) == number

        first, salted, adapted, last = (prompt(4) for _ in range(4))
        with router(port, log) as route:
            other = 1 - (default := route(first))
            engines[other].serve(first)
            wait_until(lambda: is_sent_to(other, first))

            engines[other].serve(salted, cache_salt="tenant")
            if "lora_config" in model:
                engines[other].serve(adapted, lora_request=LoRARequest("legal", 1, str(tmp_path)))
            assert engines[other].scheduler.reset_prefix_cache()
            engines[other].serve(last)
            wait_until(lambda: is_sent_to(other, last))
            assert [route(tokens) for tokens in (first, salted, adapted)] == [other, default, default]

            assert engines[other].scheduler.reset_prefix_cache(reset_connector=True)
            wait_until(lambda: route(first) == default)

        for engine, tokens in zip(engines, (first, last), strict=True):
            engine.serve(tokens)
        with router(port, log) as route:
            wait_until(lambda: is_sent_to(0, first) and is_sent_to(1, last))
    assert "decode batch" not in log.read_text()
