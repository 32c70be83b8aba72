"""`vllm-ascend-cache bench`: our code beside the installed stock code, on the device at hand."""

import argparse
import contextlib
import json
import sys

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_VOCAB, MAX_BATCH = 2**20, 1024


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("bench", help="time our code beside stock vllm-ascend", description=__doc__)
    subjects = parser.add_subparsers(title="subjects", metavar="SUBJECT", required=True)
    sampler = subjects.add_parser(
        "sampler", help="time one call of each sampler", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    sampler.add_argument("--model", default=DEFAULT_MODEL, help="a name or directory; run on the CPU for its logits")
    sampler.add_argument("--vocab", nargs="+", type=int, default=[151_936, 248_320], help="vocabulary sizes")
    sampler.add_argument("--batch", nargs="+", type=int, default=[1, 8, 32, 128], help="batch sizes")
    sampler.add_argument("--repeats", type=int, default=3, help="timed calls for each cell; the quickest counts")
    sampler.add_argument("--json", action="store_true", help="print a list of objects in place of the table")
    sampler.set_defaults(run=run_sampler, refuse=sampler.error)


def run_sampler(args: argparse.Namespace) -> int:
    for flag, values, limit in [("--vocab", args.vocab, MAX_VOCAB), ("--batch", args.batch, MAX_BATCH)]:
        if not all(1 <= value <= limit for value in values):
            args.refuse(f"{flag} takes numbers from 1 to {limit}")
    if args.repeats < 1:
        args.refuse("--repeats takes a number from 1 up")

    # vLLM logs to standard output.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            from vllm_ascend_cache.cli import bench_sampler
            from vllm_ascend_cache.cli.bench_logits import model_logits

            real = model_logits(args.model, max(args.batch))
        except ImportError as error:
            return _fail(f"this needs torch and transformers, which come with vLLM: {error}")
        except (OSError, ValueError) as error:
            return _fail(f"cannot run --model {args.model!r}: {error}")
        cells = bench_sampler.measure(real, args.vocab, args.batch, args.repeats)
    print(json.dumps([cell._asdict() for cell in cells], indent=2) if args.json else bench_sampler.table(cells))
    return 0


def _fail(message: str) -> int:
    print(f"vllm-ascend-cache bench sampler: {message}", file=sys.stderr)
    return 1
