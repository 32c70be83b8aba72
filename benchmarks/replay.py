"""How close `replay` comes to reference figures for eight replicas, and to real engines with tiers.

    simulator/run python -m benchmarks.replay conversation_trace.jsonl [--models dense hybrid] [--requests N]

The reference figures are for Mooncake's conversation trace; docs/replay.md says where to get it. The engines run a
tiny model on generated conversations. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.retention import print_header, print_row
from rigs import tiny_models
from rigs.harness import LINE
from rigs.recording import NUM_REQUESTS, TIERS, disagreements, replayed, served_and_replayed

NUM_REPLICAS = 8
COLUMNS = ("Round robin", "Routed by prefix", "One pool")
# LRU's hit rates by the blocks of all replicas together, from an earlier, separate simulation.
REFERENCE = {4_000: (0.049, 0.092, 0.092), 8_000: (0.063, 0.181, 0.189), 16_000: (0.083, 0.271, 0.273)}
MAX_DIFFERENCE = 0.01


def against_the_reference(trace: Path) -> Iterator[str]:
    """Print a table, and yield the targets missed."""
    print_header("Blocks", *(f"{column} (reference)" for column in COLUMNS))
    for num_blocks, expected in REFERENCE.items():
        rows = replayed(trace, "--policy=lru", f"--replicas={NUM_REPLICAS}", f"--blocks={num_blocks // NUM_REPLICAS}")
        rows += replayed(trace, "--policy=lru", f"--blocks={num_blocks}")
        pairs = [(row["token_hit_rate"], rate) for row, rate in zip(rows, expected, strict=True)]
        print_row(f"{num_blocks:,}", *(f"{ours:.1%} ({rate:.1%})" for ours, rate in pairs))
        for column, (ours, rate) in zip(COLUMNS, pairs, strict=True):
            if abs(ours - rate) > MAX_DIFFERENCE:
                yield f"{column}, {num_blocks:,} blocks"


def against_engines(models: list[str], num_requests: int) -> Iterator[str]:
    results = {}
    for name in models:
        with tempfile.TemporaryDirectory() as directory:
            model = Path(directory, "model")
            getattr(tiny_models, name)(model)
            results[name] = served_and_replayed(model, Path(directory), num_requests)
    print_header("Line", "Model", "Hit tokens", *map(str.capitalize, TIERS), "All")
    for name, (served, ours) in results.items():
        for source, hits in [("Engines", served), ("Replay", ours)]:
            print_row(LINE, name, source, *(f"{count:,}" for count in (*hits.values(), sum(hits.values()))))
        yield from (f"{name} model, {tier}" for tier in disagreements(served, ours))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, nargs="?", help="without it, only the engines run")
    parser.add_argument("--models", nargs="*", choices=["dense", "hybrid"], default=["dense", "hybrid"])
    parser.add_argument("--requests", type=int, default=NUM_REQUESTS, help="for the engines")
    args = parser.parse_args()
    missed = list(against_the_reference(args.trace)) if args.trace else []
    missed += against_engines(args.models, args.requests) if args.models else ()
    for target in missed:
        print(f"Missed: {target}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
