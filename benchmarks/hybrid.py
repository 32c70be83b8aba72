"""What a hybrid model writes to a disk, and how close `replay` comes to vLLM's real scheduler.

    simulator/run python -m benchmarks.hybrid [TRACE] [--requests N] [--blocks N...]

One token stands for several, so that a block holds 16. Exits with 1 if a target is missed.
"""

import argparse
import random
import sys
from pathlib import Path

from benchmarks.retention import print_header, print_row
from benchmarks.scheduler_trace import BLOCK_SIZE, CHUNK_SIZE, SCALE, prompt_of, read
from rigs.scheduler import LINE, NUM_STATE_GROUPS, Rig
from rigs.simulation.engine import SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.storage import SimulatedStorage
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec
from vllm_ascend_cache.tools.replay.caches.block_cache import Shape
from vllm_ascend_cache.tools.replay.caches.deployment import Deployment, replay_deployment
from vllm_ascend_cache.tools.replay.reader import Trace

LONG_PROMPT = 32_768
MAX_WRITTEN = 1.5
MAX_REPLAY_ERROR = 0.1


def written(block_size: int, num_drafts: int) -> float:
    """For one cold prompt, as a multiple of its attention blocks. Every chunk is one block, and so leaves a state."""
    runtime = SimulatedRuntime()
    disk = SimulatedStorage(runtime, random.Random(0))
    options = dict(layout="hybrid", num_drafts=num_drafts, max_num_batched_tokens=BLOCK_SIZE + 1 + num_drafts)
    try:
        engine = SimulatedEngine(runtime, 400, 400, [TierSpec(DISK, disk)], **options)
        engine.serve([1] * (LONG_PROMPT * BLOCK_SIZE // block_size), 2)
        runtime.sleep(10)
    finally:
        runtime.stop()
    return len(disk.entries) / (LONG_PROMPT // block_size)


def served_and_replayed(records: list[dict], num_blocks: int) -> tuple[float, float]:
    rig = Rig(num_blocks, layout="hybrid", block_size=BLOCK_SIZE, max_num_batched_tokens=CHUNK_SIZE)
    lengths = [record["input_length"] // SCALE or 1 for record in records]
    prompts = [record["hash_ids"][: length // BLOCK_SIZE] for record, length in zip(records, lengths, strict=True)]
    trace = Trace(BLOCK_SIZE, prompts, sum(lengths), lengths)
    deployment = Deployment(Shape(BLOCK_SIZE, NUM_STATE_GROUPS), num_blocks, chunk_size=CHUNK_SIZE)
    served = sum(rig.serve(prompt_of(record)) for record in records)
    return served / sum(lengths), sum(map(sum, replay_deployment(trace, deployment, "default"))) / sum(lengths)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, nargs="?")
    parser.add_argument("--requests", type=int, default=2000, help="from the start of the trace")
    parser.add_argument("--blocks", type=int, nargs="+", default=[500, 2000, 50_000])
    args = parser.parse_args()
    ratios = {size: [written(size, num_drafts) for num_drafts in (0, 2)] for size in (384, 640, 1024, 2048)}
    records = read(args.trace)[: args.requests] if args.trace else []
    rates = {num_blocks: served_and_replayed(records, num_blocks) for num_blocks in args.blocks if records}

    print_header("Line", "Block", "Written", "With MTP")
    for size, pair in ratios.items():
        print_row(LINE, size, *(f"{ratio:.2f}" for ratio in pair))
    print_header("Line", "Blocks", "Scheduler", "Replay", "Ratio")
    for num_blocks, (served, replayed) in rates.items():
        print_row(LINE, f"{num_blocks:,}", f"{served:.1%}", f"{replayed:.1%}", f"{replayed / max(served, 1e-9):.2f}")
    is_close = all(abs(replayed - served) <= MAX_REPLAY_ERROR * served for served, replayed in rates.values())
    return int(not is_close or max(map(max, ratios.values())) > MAX_WRITTEN)


if __name__ == "__main__":
    sys.exit(main())
