"""Flags and kinds of value that several commands share."""

import argparse
from collections.abc import Callable
from contextlib import suppress

URL_HELP = "the server's address, such as http://127.0.0.1:8000, with or without /v1"
URLS_HELP = f"{URL_HELP}. The address of `serve` stands for all its replicas"
LOG_HELP = "bodies for chat, completions, Messages or Responses, as lines or a JSON array; - for standard input"
KEY_HELP = "The API key comes from VLLM_API_KEY or OPENAI_API_KEY."


class Refusal(Exception):
    """A command cannot go on, for a reason that the user can fix."""


def number(kind: type[int] | type[float], least: float, most: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a plain {noun} from {least:g} to {most}")

    return parse


def size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        if (num_bytes := TypeAdapter(ByteSize).validate_python(text)) > 0:
            return int(num_bytes)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 2GiB")


def add_server_flags(parser: argparse.ArgumentParser, default_rank: int | None) -> None:
    default = "the server chooses" if default_rank is None else default_rank
    parser.add_argument(
        "--data-parallel-rank",
        type=number(int, 0, 9999),
        default=default_rank,
        metavar="N",
        help=f"which engine of a data-parallel server gets the requests (default: {default})",
    )
    parser.add_argument(
        "--timeout",
        type=number(int, 1, 86400),
        default=600,
        metavar="SECONDS",
        help="how long to wait for one answer (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the text")
