"""Reads the log in its order, and keeps only each prompt's tokens and outline."""

import argparse
import asyncio
import dataclasses
import io
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing
from itertools import islice
from operator import attrgetter

import numpy as np
from tqdm import tqdm

from vllm_ascend_cache.tools.client import Client, ServerError
from vllm_ascend_cache.tools.explain.history import History, Loss, Prompt
from vllm_ascend_cache.tools.explain.outline import Outline, cause_of
from vllm_ascend_cache.tools.explain.report import Cause, Example, Report
from vllm_ascend_cache.tools.explain.sources import Local, Remote, Source
from vllm_ascend_cache.tools.json_lines import TraceError, name_of, open_input, read_past_errors
from vllm_ascend_cache.tools.options import Refusal
from vllm_ascend_cache.tools.prompts.tokenizing import completions_of
from vllm_ascend_cache.tools.request_log import MAX_REQUEST_LENGTH, LoggedRequest, read_request
from vllm_ascend_cache.tools.warm.summary import MOST_LISTED_FAILURES, Failure

# Four bytes each.
MAX_TOKENS = 500_000_000
_LINES_AT_ONCE = 16
_TIMEOUT = 600
_TOKENS_SHOWN = 24


def run(args: argparse.Namespace) -> int:
    name = name_of(args.file)
    try:
        if not (args.url or args.model):
            raise Refusal("give --url or --model, for the tokens")
        with open_input(args.file) as file:
            report = asyncio.run(_explain(args, file))
        if not report.requests:
            raise TraceError("none of its lines can be used" if report.failed_lines else "it has no requests")
    except (Refusal, ServerError) as error:
        return _fail(str(error))
    except TraceError as error:
        return _fail(f"{name}: {error}")
    except OSError as error:
        return _fail(f"{name}: {error.strerror}")
    print(json.dumps(dataclasses.asdict(report), indent=2) if args.json else report.text())
    for warning in report.warnings:
        print(f"vllm-ascend-cache explain: warning: {warning}", file=sys.stderr)
    return int(report.failed_lines > 0)


def _fail(message: str) -> int:
    print(f"vllm-ascend-cache explain: {message}", file=sys.stderr)
    return 2


async def _explain(args: argparse.Namespace, file: io.BufferedReader) -> Report:
    async with AsyncExitStack() as stack:
        source: Source = Local(args.model)
        if args.url:
            client = await stack.enter_async_context(aclosing(Client(args.url, _TIMEOUT, None)))
            source = Remote(client, (await client.model(args.model)).id, await client.version())
        analysis = _Analysis(source)
        lines = iter(tqdm(read_past_errors(file, MAX_REQUEST_LENGTH), "Reading", unit="req", leave=False, disable=None))
        while some := list(islice(lines, _LINES_AT_ONCE)):
            await analysis.add(some)
        return await analysis.report(args.top)


class _Analysis:
    def __init__(self, source: Source) -> None:
        self._source, self._report = source, Report()
        self._histories: dict[object, History] = defaultdict(History)
        self._losses: dict[str, list[Loss]] = defaultdict(list)

    async def add(self, lines: list[tuple[int, dict[str, object] | TraceError]]) -> None:
        results = await asyncio.gather(*(self._read(*line) for line in lines), return_exceptions=True)
        for (number, _), result in zip(lines, results, strict=True):
            if isinstance(result, TraceError):
                self._add_failure(number, str(result).removeprefix(f"line {number}: "))
            elif isinstance(result, BaseException):
                raise result
            else:
                self._compare(*result)

    async def report(self, top: int) -> Report:
        report = self._report
        dearest = sorted(self._losses.items(), key=lambda item: -_cost(item[1]))
        for name, losses in dearest[:top]:
            example = await self._example(max(losses, key=attrgetter("num_tokens")))
            report.causes.append(Cause(name, len(losses), _cost(losses), example, [one.prompt.line for one in losses]))
        report.other_causes, report.warnings = len(dearest[top:]), self._source.warnings()
        return report

    async def _read(self, number: int, fields: dict[str, object] | TraceError) -> tuple[History, bool, list[Prompt]]:
        if isinstance(fields, TraceError):
            raise fields
        request = read_request(number, fields)
        history = self._histories[request.scope]
        chat, prompts = await self._source.prompts(request)
        outlines = [Outline.of_chat(chat)] if chat else _outlines_of_completions(request)
        pairs = zip(prompts, outlines, strict=True)
        return history, request.stores, [Prompt.of(number, np.array(ids, np.int32), one) for ids, one in pairs]

    def _compare(self, history: History, is_stored: bool, prompts: list[Prompt]) -> None:
        report = self._report
        for prompt in prompts:
            num_reusable, loss = history.add(prompt, is_stored)
            report.requests += 1
            report.prompt_tokens += len(prompt.tokens)
            report.reusable_tokens += num_reusable
            if loss:
                report.lost_tokens += loss.num_tokens
                self._losses[cause_of(loss.predecessor.outline, prompt.outline)].append(loss)
        if report.prompt_tokens > MAX_TOKENS:
            raise TraceError(f"it is over the limit of {MAX_TOKENS:,} tokens; use a part of the log")

    def _add_failure(self, number: int, cause: str) -> None:
        self._report.failed_lines += 1
        if len(self._report.failures) < MOST_LISTED_FAILURES:
            self._report.failures.append(Failure(line=number, error=cause))
            tqdm.write(f"line {number}: {cause}", sys.stderr)

    async def _example(self, loss: Loss) -> Example:
        prompt, predecessor, position, num_tokens = loss
        after = slice(position, position + _TOKENS_SHOWN)
        parts = prompt.tokens[:position][-_TOKENS_SHOWN:], predecessor.tokens[after], prompt.tokens[after]
        before, was, now = [await self._source.text(part.tolist()) for part in parts]
        return Example(prompt.line, predecessor.line, position, num_tokens, before, was, now)


def _outlines_of_completions(request: LoggedRequest) -> list[Outline]:
    return [Outline(text=one if isinstance(one, str) else "") for one in completions_of(request)[0]]


def _cost(losses: Iterable[Loss]) -> int:
    return sum(loss.num_tokens for loss in losses)
