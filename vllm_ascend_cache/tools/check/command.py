"""Runs the checks on all the servers at once. With one server, it prints each as it ends."""

import argparse
import asyncio
import json
import sys
import time
from dataclasses import dataclass, field

from vllm_ascend_cache import __version__
from vllm_ascend_cache.tools.check.answers import Asker
from vllm_ascend_cache.tools.check.checks import Result, run_checks
from vllm_ascend_cache.tools.client import Client, RequestError, ServerError, clients_for
from vllm_ascend_cache.tools.finding import Finding

# The worst first, each with its exit status.
_VERDICTS = {"failed": 1, "unfinished": 2, "inconclusive": 0, "passed": 0}


@dataclass
class _Report:
    prints_at_once: bool = False
    results: list[Result] = field(default_factory=list)
    problem: str | None = None

    @property
    def verdict(self) -> str:
        statuses = {result.finding.status for result in self.results}
        if "failed" in statuses:
            return "failed"
        return "unfinished" if self.problem else "inconclusive" if "warning" in statuses else "passed"

    def add(self, result: Result) -> None:
        self.results.append(result)
        if self.prints_at_once:
            print(result.finding.text(), flush=True)

    def fields(self) -> dict[str, object]:
        checks = [{**finding._asdict(), **figures} for finding, figures in self.results]
        return dict(result=self.verdict, checks=checks, error=self.problem)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    reports = asyncio.run(_check_all(args))
    seconds = round(time.monotonic() - started, 1)
    verdict = min((report.verdict for report in reports), key=list(_VERDICTS).index)
    # By their place, since the report holds no address.
    names = [f"Server {number} of {len(reports)}: " * (len(reports) > 1) for number in range(1, len(reports) + 1)]
    if args.json:
        own = reports[0].fields() if len(reports) == 1 else {"servers": [report.fields() for report in reports]}
        print(json.dumps(dict(result=verdict, seconds=seconds) | own, indent=2))
    elif any(report.results for report in reports):
        for name, report in zip(names, reports, strict=True) if len(reports) > 1 else ():
            print(name + report.verdict, *(result.finding.text() for result in report.results), "", sep="\n")
        print(f"Result: {verdict}, in {seconds:.0f} s.")
    for name, report in zip(names, reports, strict=True):
        if report.problem:
            print(f"vllm-ascend-cache check: {name}{report.problem}", file=sys.stderr)
    return _VERDICTS[verdict]


async def _check_all(args: argparse.Namespace) -> list[_Report]:
    try:
        async with clients_for(args.urls, args.timeout, args.data_parallel_rank) as clients:
            reports = [_Report(prints_at_once=len(clients) == 1 and not args.json) for _ in clients]
            await asyncio.gather(*(_check(args, *pair) for pair in zip(clients, reports, strict=True)))
    except ServerError as error:
        return [_Report(problem=str(error))]
    return reports


async def _check(args: argparse.Namespace, client: Client, report: _Report) -> None:
    try:
        served, vllm = await client.model(args.model), await client.version()
        model, max_model_len = served.id, served.max_model_len
        detail = (
            f"{model}, context of {max_model_len or 'unknown'} tokens, vLLM {vllm or 'of unknown version'}, "
            f"engine {args.data_parallel_rank}.\nChecked by vllm-ascend-cache {__version__}."
        )
        figures = dict(model=model, max_model_len=max_model_len, vllm_version=vllm, command_version=__version__)
        report.add(Result(Finding("server", "ok", detail), figures))
        async for result in run_checks(Asker(client, model), max_model_len, args.wait):
            report.add(result)
    except ServerError as error:
        report.problem = str(error)
    except RequestError as error:
        report.problem = f"a test request failed: {error}"
