"""`vllm-ascend-cache check`: tests a running server's sampler and caches on its real model."""

import argparse

from vllm_ascend_cache.tools.options import KEY_HELP, URLS_HELP, add_server_flags, number


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "check",
        help="test that a running server's caches give right answers",
        description="Tests that seeded answers are reproducible, and that a hit from each cache matches a cold prompt. "
        "The report has no prompt text, address or key, so you can paste it into a bug report.",
        epilog=f"{KEY_HELP} The exit status is 1 if a check failed, and 2 if the server cannot be tested.",
    )
    parser.add_argument("urls", metavar="URL", nargs="+", help=URLS_HELP)
    parser.add_argument("--model", help="the model or LoRA adapter to test (default: the server's model)")
    parser.add_argument(
        "--wait",
        type=number(int, 0, 3600),
        default=15,
        metavar="SECONDS",
        help="how long to wait for the test's blocks to reach each tier (default: %(default)s)",
    )
    add_server_flags(parser, default_rank=0)
