"""`vllm-ascend-cache explain`: finds the changes that keep the requests of a log from hitting."""

import argparse

from vllm_ascend_cache.tools.options import KEY_HELP, LOG_HELP, URL_HELP, number


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="find the changes that keep a log's requests from hitting",
        description="Compares each request in FILE with its predecessor, and groups the changes that cost hits.",
        epilog=f"{KEY_HELP} The exit status is 1 if a line failed, and 2 if the server or the file cannot be used.",
    )
    parser.add_argument("file", metavar="FILE", help=LOG_HELP)
    parser.add_argument("--url", help=f"{URL_HELP}; it only tokenises")
    parser.add_argument("--model", help="a model's name or directory, for its tokenizer; with --url, a served model")
    parser.add_argument(
        "--top", type=number(int, 1, 10_000), default=10, metavar="N", help="how many causes to show (default: 10)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the text")
