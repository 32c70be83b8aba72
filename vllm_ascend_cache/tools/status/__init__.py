"""`vllm-ascend-cache status`: shows how each replica is doing."""

import argparse

from vllm_ascend_cache.tools.options import KEY_HELP, URLS_HELP, number


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show how each replica is doing",
        description="Shows one row for each replica, from its metrics. The figures are those since its start.",
        epilog=f"{KEY_HELP} The exit status is 1 if a replica or a tier is down, and 2 if a URL is not valid.",
    )
    parser.add_argument("urls", metavar="URL", nargs="+", help=URLS_HELP)
    parser.add_argument("--watch", action="store_true", help="go on until Ctrl-C, with the figures of the last minute")
    parser.add_argument(
        "--interval",
        type=number(float, 0.1, 3600),
        default=2,
        metavar="SECONDS",
        help="between two reports of --watch (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one object on each line")
