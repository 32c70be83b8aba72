"""`vllm-ascend-cache warm`: fills a running server's caches with the prompts in a file."""

import argparse

from vllm_ascend_cache.request_options import MAX_PRIORITY
from vllm_ascend_cache.tools.options import KEY_HELP, LOG_HELP, URLS_HELP, add_server_flags, number


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "warm",
        help="fill a running server's caches from a file of requests",
        usage="%(prog)s FILE --url URL [URL ...] [options]",
        description="Sends each request in FILE with one output token, and reports what was already cached.",
        epilog=f"{KEY_HELP} The exit status is 1 if a line failed, and 2 if the server or the file cannot be used.",
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        # In `--url URL FILE`, it is parsed as one more URL.
        nargs="?",
        help=LOG_HELP,
    )
    parser.add_argument(
        "--url", required=True, nargs="+", action="append", help=f"{URLS_HELP}; each gets every request"
    )
    parser.add_argument("--model", help="use this model for every line (default: the line's own, or the server's)")
    parser.add_argument(
        "--concurrency",
        type=number(int, 1, 512),
        default=4,
        metavar="N",
        help="how many requests to send at once (default: %(default)s)",
    )
    parser.add_argument(
        "--priority",
        type=number(int, 0, MAX_PRIORITY),
        metavar="N",
        help=f"cache_priority, from 0 to {MAX_PRIORITY}: blocks with a higher priority are evicted later",
    )
    parser.add_argument(
        "--ttl",
        type=number(int, 0, 10**9),
        metavar="SECONDS",
        help="cache_ttl: how long the priority lasts (default: as long as the server allows)",
    )
    add_server_flags(parser, default_rank=None)
