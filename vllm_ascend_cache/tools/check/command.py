"""Runs the checks, and prints each as it ends."""

import argparse
import asyncio
import json
import sys
import time
from contextlib import aclosing

from vllm_ascend_cache import __version__
from vllm_ascend_cache.tools.check.answers import Asker
from vllm_ascend_cache.tools.check.checks import Result, run_checks
from vllm_ascend_cache.tools.client import Client, RequestError, ServerError
from vllm_ascend_cache.tools.finding import Finding


def run(args: argparse.Namespace) -> int:
    results: list[Result] = []
    started, problem = time.monotonic(), None
    try:
        asyncio.run(_collect(args, results))
    except ServerError as error:
        problem = str(error)
    except RequestError as error:
        problem = f"a test request failed: {error}"
    seconds = round(time.monotonic() - started, 1)

    statuses = {result.finding.status for result in results}
    verdict = "inconclusive" if "warning" in statuses else "passed"
    verdict, status = ("failed", 1) if "failed" in statuses else ("unfinished", 2) if problem else (verdict, 0)
    if args.json:
        checks = [{**finding._asdict(), **figures} for finding, figures in results]
        print(json.dumps(dict(result=verdict, seconds=seconds, checks=checks, error=problem), indent=2))
    elif results:
        print(f"Result: {verdict}, in {seconds:.0f} s.")
    if problem:
        print(f"vllm-ascend-cache check: {problem}", file=sys.stderr)
    return status


async def _collect(args: argparse.Namespace, results: list[Result]) -> None:
    def report(result: Result) -> None:
        results.append(result)
        if not args.json:
            print(result.finding.text(), flush=True)

    async with aclosing(Client(args.url, args.timeout, args.data_parallel_rank)) as client:
        served, vllm = await client.model(args.model), await client.version()
        model, max_model_len = served.id, served.max_model_len
        detail = (
            f"{model}, context of {max_model_len or 'unknown'} tokens, vLLM {vllm or 'of unknown version'}, "
            f"engine {args.data_parallel_rank}.\nChecked by vllm-ascend-cache {__version__}."
        )
        figures = dict(model=model, max_model_len=max_model_len, vllm_version=vllm, command_version=__version__)
        report(Result(Finding("server", "ok", detail), figures))
        async for result in run_checks(Asker(client, model), max_model_len, args.wait):
            report(result)
