"""Flags that the commands for a running server share."""

import argparse
from collections.abc import Callable

URL_HELP = "the server's address, such as http://127.0.0.1:8000, with or without /v1"
KEY_HELP = "The API key comes from VLLM_API_KEY or OPENAI_API_KEY."


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"use a whole number from {least} to {most:,}")
        return int(text)

    return parse


def add_server_flags(parser: argparse.ArgumentParser, default_rank: int | None) -> None:
    default = "the server chooses" if default_rank is None else default_rank
    parser.add_argument(
        "--data-parallel-rank",
        type=whole_number(0, 9999),
        default=default_rank,
        metavar="N",
        help=f"which engine of a data-parallel server gets the requests (default: {default})",
    )
    parser.add_argument(
        "--timeout",
        type=whole_number(1, 86400),
        default=600,
        metavar="SECONDS",
        help="how long to wait for one answer (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the text")
