"""`vllm-ascend-cache bench`: measures the plugin and the installed vllm-ascend on this machine's device."""

import argparse

from vllm_ascend_cache.tools.options import number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
        choices=["sampler", "copies", "tiers", "all"],
        help="what to time: one sampling step, block copies between device and host, or your disk and store",
    )
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="sampler: a model name or directory; it runs on the CPU to give logits"
    )
    size, count, repeats = number(int, 1, 2**20), number(int, 1, 1024), number(int, 1, 1000)
    parser.add_argument("--vocab", nargs="+", type=size, default=[151_936, 248_320], help="sampler: vocabulary sizes")
    parser.add_argument("--batch", nargs="+", type=count, default=[1, 8, 32, 128], help="sampler: batch sizes")
    parser.add_argument("--blocks", type=count, default=32, help="copies and tiers: how many 18.9 MB blocks to move")
    parser.add_argument("--repeats", type=repeats, default=3, help="how many times to run each case")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of the tables")
