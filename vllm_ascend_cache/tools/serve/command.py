"""Plans, checks, and then prints or runs the plan."""

import argparse
import asyncio
import resource
import sys

from vllm_ascend_cache.tools.options import Refusal
from vllm_ascend_cache.tools.serve import checks
from vllm_ascend_cache.tools.serve.host import Host
from vllm_ascend_cache.tools.serve.plan import Plan


def run(args: argparse.Namespace) -> int:
    try:
        plan = Plan(args)
        if args.dry_run:
            _print_commands(plan)
        problems = checks.problems(plan)
        for problem in problems:
            _complain(f"on this host, {problem}" if args.dry_run else problem)
        if args.dry_run or problems:
            return 0 if args.dry_run else 2
        # A request in flight takes four sockets.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if asyncio.run(Host(plan, args.router_memory).run()):
            return 0
    except Refusal as refusal:
        _complain(str(refusal))
        return 2
    _complain("no replica could start; its log above says why")
    return 1


def _print_commands(plan: Plan) -> None:
    for number in range(plan.num_replicas):
        print(plan.replica(number).text())
    if plan.has_router:
        print("# BLOCK_SIZE is that of the first replica to be ready. The workers are this command's relay.")
        print(plan.router("BLOCK_SIZE").text())
    if plan.has_front:
        print(f"# This command itself listens on port {plan.port} of {plan.host}.")


def _complain(problem: str) -> None:
    print(f"vllm-ascend-cache serve: {problem}", file=sys.stderr)
