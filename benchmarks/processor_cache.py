"""The processor cache on 1080p images, with Qwen3-VL's real preprocessing, as one API server runs it.

    simulator/run [--line 0.35] python -m benchmarks.processor_cache

The time is that of turning a decoded image and its text into an engine's input. It is the host's work on any machine.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import transformers as hf
from vllm import EngineArgs
from vllm.renderers import renderer_from_config

from rigs import tiny_models
from rigs.media import finish_writes, image, prompt
from vllm_ascend_cache import settings

BUDGET_GIB, ROUNDS = 0.25, 31
# Qwen3-VL's own preprocessor_config.json.
PREPROCESSING = dict(patch_size=16, size={"shortest_edge": 65536, "longest_edge": 16777216})


def renderer(model, gib, directory=""):
    os.environ[settings.variable("processor_dir")] = directory
    settings.current.cache_clear()
    options = dict(dtype="float16", enforce_eager=True, max_model_len=4096, mm_processor_cache_gb=gib)
    return renderer_from_config(EngineArgs(model, **options).create_engine_config())


def milliseconds(one, picture):
    """Until the engine's input is ready, and from then until the cache has written it."""
    started = time.perf_counter()
    one.render_cmpl([prompt("Look", picture)])
    ready = time.perf_counter()
    finish_writes()
    return 1000 * (ready - started), 1000 * (time.perf_counter() - ready)


def megabytes_held(directory):
    files = sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file()) if directory else 0
    return (psutil.Process().memory_info().rss + files) / 1e6


def measure(title, plain, cached, directory):
    (sample,) = plain.render_cmpl([prompt("Look", *pictures(0, 1))])
    item_bytes = sample["mm_kwargs"]["image"][0]["pixel_values"].data.nbytes
    per_budget, held = int(BUDGET_GIB * 2**30 / item_bytes) + 1, []
    for lap in range(1, 11):
        for picture in pictures(100 * lap, per_budget):
            milliseconds(cached, picture)
        held.append(megabytes_held(directory))

    # With the cache full, so that each miss evicts too.
    times = [[milliseconds(one, picture) for one in (plain, cached, cached)] for picture in pictures(0, ROUNDS + 1)]
    (none, _), (miss, behind), (hit, _) = np.median(times[1:], 0)
    assert cached.mm_processor_cache.make_stats().hits == ROUNDS + 1
    cells = f"{none:.0f} ms | {miss:.0f} ms | {miss / none:.2f}x | {behind:.0f} ms | {hit:.1f} ms | {miss / hit:.1f}x"
    print(f"| {title} | {cells} | {held[1]:.0f} MB | {held[-1]:.0f} MB |", flush=True)


def pictures(first, count):
    return (image(seed, 1080, 1920, 3) for seed in range(first, first + count))


def main():
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        tiny_models.vision(model)
        processor = hf.AutoProcessor.from_pretrained(model)
        processor.image_processor = hf.Qwen2VLImageProcessor(**PREPROCESSING)
        processor.save_pretrained(model)
        plain, caches = renderer(model, 0), [renderer(model, BUDGET_GIB), renderer(model, BUDGET_GIB, shared)]
        print("| Cache | No cache | Miss | Against none | Writing on | Hit | Faster | Memory at 2 budgets | At 10 |")
        print("|---" * 9 + "|")
        measure("One server's own", plain, caches[0], None)
        measure("Shared", plain, caches[1], shared)


if __name__ == "__main__":
    main()
