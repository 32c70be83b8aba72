"""`vllm bench serve` against a vision server with everything on, every cache too small, and clients that hang up.

An operator meanwhile warms tenants' prompts and erases them.

    make servers && simulator/run [--line 0.35] python -m benchmarks.soak [MINUTES]

It needs valkey-server on PATH. The exit status is 1 if a request failed, or hit an erased block.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from rigs import harness, servers, tiny_models
from rigs.media import TEMPLATE, as_url, chat, image
from rigs.tiers import disk

OPTIONS = dict(chat_template=TEMPLATE, max_model_len=768, max_num_batched_tokens=256, max_num_seqs=8)
OPTIONS.update(num_gpu_blocks_override=20, kv_offloading_size=0.01, mm_processor_cache_gb=0.004)
LOAD = """--backend openai-chat --endpoint /v1/chat/completions --dataset-name random-mm --random-prefix-len 130
--random-input-len 200 --random-output-len 24 --random-range-ratio 0.6 --random-mm-bucket-config {(128,128,1):1}
--num-prompts 100 --max-concurrency 12 --temperature 0.8 --top-p 0.9 --ignore-eos --disable-tqdm --save-result"""
SHOWN = ("num_preemptions", "kv_tier_hits", "kv_tier_errors", "kv_tier_damaged_blocks", "_cache_hits", "evict")


def bench(server, directory, seed):
    target = ["--model", server.model, "--base-url", str(server.client.base_url).rstrip("/")]
    command = ["vllm", "bench", "serve", *LOAD.split(), *target, "--seed", str(seed), "--result-filename", "load.json"]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads((directory / "load.json").read_text())
    return Counter(completed=result["completed"], failed=result["failed"])


def hang_up(server, stop, counts):
    """At any point from the queue to the middle of an answer. These requests repeat, and have priorities."""
    rng = random.Random(0)
    while not stop.wait(rng.uniform(0, 0.5)):
        number = rng.randrange(60)
        body = dict(model=server.model, messages=chat(f"{number} go" * 100, as_url(image(number))), ignore_eos=True)
        body.update(max_tokens=200, stream=True, vllm_xargs=dict(cache_priority=number, cache_ttl=20))
        call = server.client.stream("POST", "/v1/chat/completions", json=body, timeout=rng.choice([0.02, 0.3, 30]))
        with suppress(httpx.TimeoutException), call as response:
            counts["failed"] += response.status_code != 200
            list(itertools.islice(response.iter_lines(), rng.randrange(10)))
        counts["hung up"] += 1


def operate(server, stop, counts, places):
    """Each round warms a tenant, erases it or everything, and asks again."""

    def run(*arguments, lines=None):
        command = ["vllm-ascend-cache", *arguments, "--json"]
        done = subprocess.run(command, input=lines, capture_output=True, text=True)
        counts["failed"] += bool(done.returncode)

    def num_cached(body):
        answer = server.post("/v1/completions", **body, max_tokens=1, vllm_xargs={"cache_from": "device"}).json()
        return sum(answer["kv_transfer_params"]["ascend_cache_hits"].values())

    for turn in itertools.takewhile(lambda _: not stop.wait(10), itertools.count()):
        body = {"prompt": "Warm. " * 60, "cache_salt": f"tenant {turn % 3}"}
        run("warm", "-", "--url", str(server.client.base_url), "--priority", "100", lines=json.dumps(body))
        counts["warmed and hit"] += num_cached(body) > 0
        run("store", "clear", places[turn % 2], *([] if turn % 5 == 4 else ["--salt", body["cache_salt"]]))
        time.sleep(2)
        counts["failed"] += num_cached(body) > 0
        counts["erasures"] += 1
    for place in places:
        run("store", "verify", place)


def watch(server, stop, samples):
    root = psutil.Process(server.pid)
    while not stop.wait(2):
        usage = [
            (one.memory_info().rss / 1e6, one.num_fds(), one.num_threads()) for one in (root, *root.children(True))
        ]
        samples.append(np.sum(usage, 0))


def soak(server, directory, seconds, places):
    stop, samples, counts, aside, operations = threading.Event(), [], Counter(), Counter(), Counter()
    jobs = [(watch, samples), (hang_up, aside), (operate, operations, places)]
    threads = [threading.Thread(target=job, args=(server, stop, *rest)) for job, *rest in jobs]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    try:
        # Each set of prompts comes twice, so that the lower tiers are read too.
        for turn in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
            counts.update(bench(server, directory, turn // 2))
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    counts.update(aside)
    counts.update(operations)
    return counts, samples


def report(server, counts, samples):
    print(dict(counts))
    for name, values in zip(["RSS, MB", "descriptors", "threads"], np.transpose(samples), strict=True):
        print(f"{name}, median of each fifth:", *(f"{np.median(part):.0f}" for part in np.array_split(values, 5)))
    for family in text_string_to_metric_families(server.metrics()):
        for sample in family.samples if any(part in family.name for part in SHOWN) else ():
            if sample.name.endswith("_total"):
                labels = [value for name, value in sample.labels.items() if name not in ("model_name", "engine")]
                print(sample.name, *labels, f"{sample.value:.0f}")


def main():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        tiny_models.vision(root / "model")
        with servers.Valkey(root / "valkey", "--maxmemory", "120mb", "--maxmemory-policy", "allkeys-lru") as store:
            env = dict(STORE_URL=store.url, ENCODER_SIZE="2MiB", TRACE_FILE=str(root / "trace.jsonl"))
            env = disk(root / "disk", "30MiB") | {f"VLLM_ASCEND_CACHE_{key}": value for key, value in env.items()}
            with harness.server(root / "model", root, env, **OPTIONS) as server:
                seconds = 60 * float(next(iter(sys.argv[1:]), 10))
                counts, samples = soak(server, root, seconds, [str(root / "disk"), store.url])
                report(server, counts, samples)
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
