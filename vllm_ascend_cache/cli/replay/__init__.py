"""The arguments of `vllm-ascend-cache replay`. The work is in `run.py`, so that `--help` is quick."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

POLICIES = ("default", "lru", "hits", "optimal")


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="find out how much cache a request trace needs",
        description="Run a request trace through the retention policy that serves, and report the hit rate by size.",
        epilog="Example: vllm-ascend-cache replay trace.jsonl --model Qwen/Qwen3-8B --gib 16 64 256",
    )
    parser.add_argument("trace", metavar="TRACE", help="Mooncake-format JSON Lines, plain or gzip; - is standard input")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--blocks",
        type=_number(int, 1, 10**9),
        nargs="+",
        action="extend",
        metavar="N",
        help="cache sizes in the trace's blocks (default: six sizes, up to all that the trace can use)",
    )
    sizes.add_argument(
        "--gib",
        type=_number(float, 1e-6, 10**6),
        nargs="+",
        action="extend",
        metavar="G",
        help="cache sizes in GiB, over all ranks; needs --model",
    )
    parser.add_argument(
        "--block-size",
        type=_number(int, 1, 10**6),
        metavar="T",
        help="tokens for each id in the trace (default: read or inferred from the trace)",
    )
    parser.add_argument(
        "--policy", choices=POLICIES, nargs="+", action="extend", help="policies to compare (default: default lru)"
    )
    parser.add_argument("--model", help="a model's directory or hub name, for sizes in GiB and the prefill time saved")
    parser.add_argument(
        "--prefill-speed",
        type=_number(float, 1e-3, 10**9),
        metavar="TOKENS_PER_S",
        help="your server's measured prefill speed (default: estimated from --model)",
    )
    parser.add_argument(
        "--max-num-batched-tokens",
        type=_number(int, 1, 10**9),
        default=2048,
        metavar="N",
        help="your server's, for a hybrid model: each prefill chunk leaves a state (default: %(default)s)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw hit rate against size: .png, .svg, .pdf, .jpg")
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from vllm_ascend_cache.cli.replay.run import run

    return run(args)


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text!r} is not a plain {noun} from {low:g} to {high}")
        return value

    return parse
