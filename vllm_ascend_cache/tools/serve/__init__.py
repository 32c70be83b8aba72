"""`vllm-ascend-cache serve`: runs a model's replicas on this host, as one server."""

import argparse

from vllm_ascend_cache.tools.options import number, size
from vllm_ascend_cache.tools.serve.recipes import RECIPES

MOST_REPLICAS = 64


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="serve a model on one chip or on a whole host",
        usage="%(prog)s MODEL [options] [vLLM's flags]",
        description="Starts the replicas, with vllm-router if there are several, and restarts any that dies.",
        epilog="Other flags go to each `vllm serve`, and win over the recipe's. The tiers come from the same flags and "
        "settings as there. With --api-key or VLLM_API_KEY, every route but /health needs the key.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a model's name or directory")
    parser.add_argument("--replicas", type=number(int, 1, MOST_REPLICAS), default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--chips", type=number(int, 1, 64), metavar="N", help="for each replica (default: the recipe's)"
    )
    parser.add_argument("--recipe", choices=RECIPES, default="dense", help="default: dense")
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument(
        "--port", type=number(int, 1, 65535), metavar="P", help="default: 8000; replica N listens on P + 100 + N"
    )
    parser.add_argument(
        "--router-memory",
        type=size,
        default="2GiB",
        metavar="SIZE",
        help="the router is restarted once its index makes it this large (default: %(default)s)",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and start nothing")
    parser.set_defaults(other_flags=[])
