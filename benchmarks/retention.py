"""The default retention policy's hit rate against LRU's, on a real trace and on generated traffic.

    python -m benchmarks.retention conversation_trace.jsonl

Prints the tables of docs/retention.md, and exits with 1 if a target is missed. The first
table's targets are for Mooncake's conversation trace; docs/replay.md says where to get it.
"""

import argparse
import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from rigs.traces import read_trace
from rigs.traffic import TRAFFIC, generate
from vllm_ascend_cache.tools.replay.caches.dense import Prompts, replay
from vllm_ascend_cache.tools.replay.reader import Trace

SIZES = (500, 1_000, 2_000, 5_000, 10_000, 20_000, 50_000)
MIN_GAINS = {2_000: 1.8, 5_000: 1.3, 10_000: 1.05}
MAX_CLOCK_EFFECT = 0.03
MIN_GAIN_ANYWHERE = 0.98


def hits(prompts: Prompts, policy: str, size: int) -> int:
    return sum(replay(prompts, policy, size))


def with_clock(lines: list[str], factor: float) -> Trace:
    records = (json.loads(line) for line in lines if line.strip())
    text = "\n".join(json.dumps({**record, "timestamp": record.get("timestamp", 0) * factor}) for record in records)
    return read_trace(io.BufferedReader(io.BytesIO(text.encode())))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: object) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def measure_trace(trace: Trace, retimed: list[Trace]) -> Iterable[str]:
    """Print the first table, and yield the targets missed."""
    print_header("Blocks", "`lru`", "`hits`", "`default`", "Optimum", "`default` / `lru`", "Clock x100, /100")
    for size in SIZES:
        counts = {name: hits(trace.prompts, name, size) for name in ("lru", "hits", "default", "optimal")}
        gain = counts["default"] / max(1, counts["lru"])
        if counts["default"] < MIN_GAINS.get(size, MIN_GAIN_ANYWHERE) * counts["lru"]:
            yield f"the trace at {size:,} blocks: {gain:.3f} of LRU"
        clock_effects = []
        if size in MIN_GAINS:
            clock_effects = [
                (hits(other.prompts, "default", size) - counts["default"]) / max(1, counts["default"])
                for other in retimed
            ]
        if any(abs(effect) > MAX_CLOCK_EFFECT for effect in clock_effects):
            yield f"another clock at {size:,} blocks"
        rates = (f"{count * trace.block_size / max(1, trace.num_input_tokens):.1%}" for count in counts.values())
        print_row(f"{size:,}", *rates, f"{gain:.3f}", ", ".join(f"{effect:+.1%}" for effect in clock_effects))


def measure_generated(num_requests: int, seed: int) -> Iterable[str]:
    """Print the second table, and yield the targets missed."""
    print_header("Traffic", *(f"{size:,}" for size in SIZES))
    for name in TRAFFIC:
        prompts = generate(name, num_requests, seed)
        cells = []
        for size in SIZES:
            ours, lru = hits(prompts, "default", size), hits(prompts, "lru", size)
            cells.append(f"{ours / lru:.3f}" if lru else f"{ours / sum(map(len, prompts)):.0%} against 0")
            if ours < MIN_GAIN_ANYWHERE * lru:
                yield f"{name} at {size:,} blocks: {cells[-1]} of LRU"
        print_row(name, *cells)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, help="an uncompressed Mooncake-format trace")
    parser.add_argument("--requests", type=int, default=10_000, help="of each kind of generated traffic")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 1 <= args.requests <= 1_000_000:
        parser.error("--requests must be from 1 to 1,000,000")
    try:
        with args.trace.open("rb") as file:
            trace = read_trace(file)
        lines = args.trace.read_text(encoding="utf-8-sig").split("\n")
        retimed = [with_clock(lines, factor) for factor in (100, 0.01)]
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"{args.trace}: {error}")
    missed = [*measure_trace(trace, retimed), *measure_generated(args.requests, args.seed)]
    print("\nMissed: " + "; ".join(missed) if missed else "\nEvery target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
