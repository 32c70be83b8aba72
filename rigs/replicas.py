"""Real engines behind `vllm-ascend-cache serve`, and conversations to send."""

import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from rigs import harness, hosts, media, recipes
from rigs.tiers import disk

# Each holds about one conversation.
DEVICE_BLOCKS = {"vision": 12, "hybrid": 22}
_PARTS_OF_A_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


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
    def __init__(self, model, host):
        self.model, self.host, self.client, self.replicas = model, host, host.client, host.replicas
        # For each request.
        self.path, self.fields = "/v1/chat/completions", {}

    def chat(self, url, text):
        """Each line is a message. Returns the prompt's tokens, and those that hit."""
        messages = [{"role": "user", "content": line} for line in text.splitlines()]
        body = {"model": self.model, "messages": messages, "max_tokens": 2} | self.fields
        usage = self.client.post(url + self.path, json=body).raise_for_status().json()["usage"]
        if "input_tokens" in usage:
            return sum(usage.get(name) or 0 for name in _PARTS_OF_A_PROMPT), usage.get("cache_read_input_tokens", 0)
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
                texts[index] += "\n" + digits(rng, 70)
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
def fleet(recipe, directory, num_replicas=4, flags=(), key=None):
    """Only sizes, the tiers and the chat template differ from the recipe's flags."""
    (model := directory / "model").mkdir()
    recipes.MODELS[recipe](model)
    sizes = f"--max-model-len 1024 --num-gpu-blocks-override {DEVICE_BLOCKS[recipe]} --max-num-seqs 4"
    flags = ["--recipe", recipe, *sizes.split(), "--kv-offloading-size=0.5", "--chat-template", media.TEMPLATE, *flags]
    with hosts.serving(model, directory, num_replicas, flags, harness.FORK | disk(directory / "disk"), key) as host:
        yield Fleet(str(model), host)
