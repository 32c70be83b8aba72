"""`vllm-ascend-cache doctor`: checks this installation and its device. The output contains no secrets."""

import argparse

DEVICE_CHECKS = ("loading", "device", "operators", "sampler", "block copies")


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the installation, the settings and the device",
        description=__doc__,
        epilog="Run it with your server's environment variables. The exit status is 1 if a check failed.",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of the text")
