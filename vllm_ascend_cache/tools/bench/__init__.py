"""`vllm-ascend-cache bench`: measures the plugin and the installed vllm-ascend on this machine's device."""

import argparse
import contextlib
import json
import sys
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LIMITS = {"vocab": 2**20, "batch": 1024, "blocks": 1024, "repeats": 1000}


class _Unavailable(Exception):
    """This installation has nothing of the kind to time."""


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="compare the plugin's speed with upstream vllm-ascend",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument(
        "subject",
        nargs="?",
        default="all",
        choices=[*_SUBJECTS, "all"],
        help="what to time: one sampling step, block copies between device and host, or your disk and store",
    )
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="sampler: a model name or directory; it runs on the CPU to give logits"
    )
    parser.add_argument("--vocab", nargs="+", type=int, default=[151_936, 248_320], help="sampler: vocabulary sizes")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8, 32, 128], help="sampler: batch sizes")
    parser.add_argument("--blocks", type=int, default=32, help="copies and tiers: how many 18.9 MB blocks to move")
    parser.add_argument("--repeats", type=int, default=3, help="how many times to run each case")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of the tables")
    parser.set_defaults(run=run, refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    for name, limit in _LIMITS.items():
        values = getattr(args, name)
        if not all(1 <= value <= limit for value in (values if isinstance(values, list) else [values])):
            args.refuse(f"--{name} takes numbers from 1 to {limit}")
    status, objects, tables = 0, [], []
    for subject in _SUBJECTS if args.subject == "all" else [args.subject]:
        try:
            # vLLM logs to standard output.
            with contextlib.redirect_stdout(sys.stderr):
                rows, table = _SUBJECTS[subject](args)
        except (_Unavailable, ImportError, OSError, ValueError) as error:
            hint = "this needs torch and transformers, which come with vLLM: " * isinstance(error, ImportError)
            print(f"vllm-ascend-cache bench {subject}: {hint}{error}", file=sys.stderr)
            status |= args.subject != "all" or not isinstance(error, _Unavailable)
        else:
            objects += [{"subject": subject} | row._asdict() for row in rows]
            tables.append(table)
    if objects:
        print(json.dumps(objects, indent=2) if args.json else "\n\n".join(tables))
    return status


def _sampler(args: argparse.Namespace) -> tuple[list[Any], str]:
    from vllm_ascend_cache.tools.bench import sampler
    from vllm_ascend_cache.tools.bench.logits import model_logits

    try:
        real = model_logits(args.model, max(args.batch))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot run --model {args.model!r}: {error}") from None
    cells = sampler.measure(real, args.vocab, args.batch, args.repeats)
    return cells, sampler.as_table(cells)


def _copies(args: argparse.Namespace) -> tuple[list[Any], str]:
    from vllm_ascend_cache.upstream import versions

    if not versions.is_310p():
        raise _Unavailable("there is no vllm-ascend for the 310P here, and so no device to copy to.")
    from vllm_ascend_cache.tools.bench import blocks

    rows = list(blocks.copies(args.blocks, args.repeats))
    return rows, blocks.as_table(rows)


def _tiers(args: argparse.Namespace) -> tuple[list[Any], str]:
    from vllm_ascend_cache import settings

    options = settings.current()
    if not (options.disk_dir or options.store_url):
        raise _Unavailable(f"neither {settings.variable('disk_dir')} nor {settings.variable('store_url')} is set.")
    from vllm_ascend_cache.tools.bench import blocks

    rows = list(blocks.tiers(options, args.blocks, args.repeats))
    return rows, blocks.as_table(rows)


_SUBJECTS = {"sampler": _sampler, "copies": _copies, "tiers": _tiers}
