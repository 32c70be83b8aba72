"""Hit rate of a Mooncake trace through vLLM's real scheduler, stock against the plugin.

    simulator/run python -m benchmarks.scheduler_trace TRACE [--blocks N...] [--layouts dense hybrid]

Requests arrive at their recorded times, overlap, and decode their recorded output lengths. To
keep a run short, one token stands for 32 of the trace's, so a block holds 16 tokens for its 512.
A trace of smaller blocks is cut into blocks of 512 tokens too.
"""

import argparse
import gzip
import json
from collections import deque
from pathlib import Path

from rigs.scheduler import LINE, Rig
from vllm_ascend_cache.trace.reader import read_trace

SCALE = 32
BLOCK_SIZE = 512 // SCALE
CHUNK_SIZE = 2048 // SCALE
# 20 ms a token, at which the cluster that served the trace has about 25 requests running.
STEP_MS = 20 * SCALE


def read(path: Path) -> list[dict]:
    with path.open("rb") as file:
        block_size = read_trace(file).block_size
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        records = [json.loads(line) for line in lines if line.strip()]
    for record in records:
        ids = record["hash_ids"]
        ends = range(512, record["input_length"] + 512, 512)
        record["hash_ids"] = [ids[min((end - 1) // block_size, len(ids) - 1)] for end in ends]
    return sorted(records, key=lambda record: record["timestamp"])


def prompt_of(record: dict) -> list[int]:
    # Rounding up would turn a partial last block into a full one.
    length = record["input_length"] // SCALE or 1
    return [block_id for block_id in record["hash_ids"] for _ in range(BLOCK_SIZE)][:length]


def hit_rate(trace: list[dict], num_blocks: int, layout: str, stock: bool) -> float:
    limits = dict(max_num_batched_tokens=1 << 16, long_prefill_token_threshold=CHUNK_SIZE)
    rig = Rig(num_blocks, stock=stock, layout=layout, block_size=BLOCK_SIZE, **limits)
    pending = deque(trace)
    now = num_prompt_tokens = 0
    while pending or rig.is_busy:
        now += STEP_MS
        while pending and pending[0]["timestamp"] <= now:
            record = pending.popleft()
            prompt = prompt_of(record)
            rig.add(prompt, -(-record["output_length"] // SCALE) or 1)
            num_prompt_tokens += len(prompt)
        rig.step()
    return sum(rig.cached_tokens.values()) / num_prompt_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--blocks", type=int, nargs="+", default=[2000, 5000, 10000])
    parser.add_argument("--layouts", nargs="+", choices=["dense", "hybrid"], default=["dense", "hybrid"])
    arguments = parser.parse_args()
    trace = read(arguments.trace)

    rows = ["| Line | Model | Blocks | Stock | Plugin | Ratio |", "|---|---|---|---|---|---|"]
    for layout in arguments.layouts:
        for num_blocks in arguments.blocks:
            stock, ours = (hit_rate(trace, num_blocks, layout, stock) for stock in (True, False))
            rows.append(f"| {LINE} | {layout} | {num_blocks:,} | {stock:.1%} | {ours:.1%} | {ours / stock:.2f} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
