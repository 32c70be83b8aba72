"""`vllm-ascend-cache doctor`: checks this installation and its device. The output contains no secrets."""

import argparse
import json


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the installation, the settings and the device",
        description=__doc__,
        epilog="Run it with your server's environment variables. The exit status is 1 if a check failed.",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of the text")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from vllm_ascend_cache.tools.doctor import host

    findings = []
    for finding in host.findings():
        findings.append(finding)
        if not args.json:
            print(finding.text(), flush=True)
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    return int(any(finding.status == "failed" for finding in findings))
