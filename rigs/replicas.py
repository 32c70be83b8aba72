"""Real engines behind the real vllm-router, as examples/replicas/run.py starts them, and conversations to send."""

import os
import random
import re
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import httpx

from rigs import harness, media, recipes
from rigs.waiting import wait_until

EXAMPLE = harness.EXAMPLES / "replicas"
# Each holds about one conversation.
DEVICE_BLOCKS = {"vision": 12, "hybrid": 22}


def free_ports(num_replicas):
    """A router's port, with free ones where the example puts the others. The system hands out none of these."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        offsets = [0, 99, *(first + number for first in (100, 200) for number in range(num_replicas))]
        with suppress(OSError), ExitStack() as stack:
            for offset in offsets:
                stack.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port


class Turn(NamedTuple):
    num_tokens: int
    num_cached: int
    # Tokens, by tier.
    restored: Counter

    @property
    def found_its_prefix(self):
        """On the replica that it went to. Any replica could restore it from the disk."""
        return self.num_cached > 0 and not self.restored["disk"]


class Fleet:
    def __init__(self, model, port, num_replicas, process, log):
        self.router = f"http://127.0.0.1:{port}"
        self.replicas = [f"http://127.0.0.1:{port + 100 + number}" for number in range(num_replicas)]
        self.client = httpx.Client(timeout=harness.TIMEOUT, trust_env=False)
        self._model, self._process, self._log = model, process, log

    def await_ready(self, name, times=1):
        def is_ready():
            assert self._process.poll() is None, self._log.read_text()
            return self._log.read_text().count(f"{name} is ready") >= times

        wait_until(is_ready, 3 * harness.TIMEOUT)

    def pid_of(self, name):
        return int(re.findall(rf"{name} is starting as process (\d+)", self._log.read_text())[-1])

    def chat(self, url, text):
        body = {"model": self._model, "messages": [{"role": "user", "content": text}], "max_tokens": 2, "seed": 1}
        usage = self.client.post(f"{url}/v1/chat/completions", json=body).raise_for_status().json()["usage"]
        return usage["prompt_tokens"], (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    def restored(self, urls=None):
        counts = Counter()
        for url in urls or self.replicas:
            page = self.client.get(f"{url}/metrics").text
            for tier, value in re.findall(r'^vllm:kv_tier_hits_total.*tier="(\w+)".* (\S+)$', page, re.MULTILINE):
                counts[tier] += int(float(value))
        return counts

    def num_answered(self, url):
        page = self.client.get(f"{url}/metrics").text
        return sum(map(float, re.findall(r"^vllm:request_success_total.* (\S+)$", page, re.MULTILINE)))

    def converse(self, texts, url_of, num_turns):
        """Returns the follow-up requests. `url_of` is given a request's number.

        First turns come together, since the router spreads only requests that overlap. The others come one at a time.
        """
        rng, turns = random.Random(0), []
        with ThreadPoolExecutor(len(self.replicas)) as pool:
            list(pool.map(self.chat, map(url_of, range(len(texts))), texts))
        for _ in range(num_turns):
            for index in rng.sample(range(len(texts)), len(texts)):
                texts[index] += digits(rng, 70)
                before = self.restored()
                num_tokens, num_cached = self.chat(url_of(len(turns)), texts[index])
                turns.append(Turn(num_tokens, num_cached, self.restored() - before))
        return turns


def digits(rng, count):
    """A token each."""
    return "".join(rng.choices("0123456789", k=count))


def first_turns(seed, count):
    rng = random.Random(seed)
    return [digits(rng, 780) for _ in range(count)]


@contextmanager
def fleet(recipe, directory, num_replicas=4):
    """Only sizes and the chat template differ from the example's flags."""
    (model := directory / "model").mkdir()
    recipes.MODELS[recipe](model)
    port, log = free_ports(num_replicas), directory / "run.log"
    flags = f"--replicas {num_replicas} --recipe {recipe} --port {port} --host-gib 0.5 --disk-size 2GiB"
    flags += f" --max-model-len 1024 --num-gpu-blocks-override {DEVICE_BLOCKS[recipe]} --max-num-seqs 4"
    command = [sys.executable, EXAMPLE / "run.py", model, *flags.split(), "--chat-template", media.TEMPLATE]
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=directory, env=os.environ | harness.FORK, stdout=file, stderr=file)
    try:
        running = Fleet(str(model), port, num_replicas, process, log)
        with running.client:
            running.await_ready("router")
            yield running
    finally:
        process.terminate()
        process.wait(harness.TIMEOUT)
