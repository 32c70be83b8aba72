"""What the tiers give and cost in a real engine, on the real small model.

    simulator/run [--line 0.35] python -m benchmarks.tier_engine

On the simulator the model computes on the CPU, so these ratios are a proxy for a card's.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

from rigs import harness
from rigs.tiers import count, disk, reset, settle, start
from vllm_ascend_cache.tools.bench.page_cache import drop_page_cache

OPTIONS = dict(max_model_len=4200, max_num_batched_tokens=2048, max_num_seqs=4, num_gpu_blocks_override=48)
TOKENS, ROUNDS = 4096, 100
rng = random.Random(0)


def timed(llm, prompts, max_tokens):
    from vllm import SamplingParams

    params, started = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True), time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - started, sum(output.num_cached_tokens for output in outputs)


def fresh(length):
    return rng.choices(range(100, 40000), k=length)


def overhead(off, on):
    """They take turns on the same new prompts. Each fills a block, which is stored while the answer is decoded."""
    ratios = []
    for turn in range(ROUNDS + 1):
        prompts, seconds = [fresh(130)], {}
        for engine in (on, off) if turn % 2 else (off, on):
            seconds[engine], cached = engine.run(timed, prompts, 4)
            settle(on)
            assert not cached
        ratios.append(seconds[on] / seconds[off])
    assert count(on, "disk", "written_bytes")
    low, median, high = statistics.quantiles(ratios[1:])
    print(f"Tiers on with no hits, against off: {median:.3f}x (quartiles {low:.3f} and {high:.3f})")


def main():
    with tempfile.TemporaryDirectory() as name:
        root, prompt = Path(name), fresh(TOKENS)
        env, tiered = disk(root / "disk"), OPTIONS | dict(kv_offloading_size=1)
        with start(harness.REAL_MODEL, root / "on", env, **tiered) as on:
            with start(harness.REAL_MODEL, root / "off", {}, **OPTIONS) as off:
                overhead(off, on)
            computed, _ = on.run(timed, [prompt], 1)
            reset(on)
            from_host, cached = on.run(timed, [prompt], 1)
            assert cached == count(on, "host", "hits") == TOKENS
        with start(harness.REAL_MODEL, root / "restarted", env, **tiered) as restarted:
            restarted.run(timed, [fresh(8)], 2)
            drop_page_cache(root.glob("disk/*/blocks/*/*"))
            from_disk, cached = restarted.run(timed, [prompt], 1)
            assert cached == count(restarted, "disk", "hits") == TOKENS
    print(f"First token of {TOKENS:,}: computed {computed:.2f} s")
    for tier, seconds in [("RAM", from_host), ("disk", from_disk)]:
        print(f"  from {tier}: {seconds:.2f} s, {computed / seconds:.0f}x")


if __name__ == "__main__":
    main()
