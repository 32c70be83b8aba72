"""Dispatches to the subcommands.

Each subcommand's module offers `add_parser(subparsers)` and sets `run=` to a function that takes
the parsed arguments and returns the exit status. It imports anything heavy inside that function.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from vllm_ascend_cache.tools import version

_SUBCOMMANDS = ("doctor", "check", "warm", "bench", "replay", "store")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend-cache", description="Tools for vLLM's KV cache on the Ascend 310P."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _SUBCOMMANDS:
        importlib.import_module(f"vllm_ascend_cache.tools.{name}").add_parser(subparsers)
    args = parser.parse_args(argv)
    # Or vLLM's log would be mixed into the report.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    try:
        status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python flushes again on exit, and must not fail then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status or 0


if __name__ == "__main__":
    sys.exit(main())
