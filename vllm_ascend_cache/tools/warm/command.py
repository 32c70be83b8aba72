"""Reads the file while it sends, so that only the requests in flight are in memory."""

import argparse
import asyncio
import dataclasses
import io
import json
import os
import signal
import sys
import time
from itertools import chain

from tqdm import tqdm

from vllm_ascend_cache.request_options import DEVICE
from vllm_ascend_cache.tools.client import Client, RequestError, ServerError, clients_for
from vllm_ascend_cache.tools.json_lines import TraceError, name_of, open_input, read_past_errors
from vllm_ascend_cache.tools.request_log import COMPLETIONS, MAX_REQUEST_LENGTH, RESPONSES, read_request
from vllm_ascend_cache.tools.warm.summary import Summary

# None of these changes the prompt's tokens.
_DROPPED = {
    # These ask for more output, or for output in another form.
    *("max_completion_tokens", "min_tokens", "n", "best_of", "use_beam_search", "stream", "stream_options"),
    # Logprobs of the prompt make the server compute it again, even if it is cached.
    *("echo", "prompt_logprobs", "logprobs", "top_logprobs", "logprob_token_ids"),
    # These belong to the request that was logged.
    *("request_id", "kv_transfer_params", "ec_transfer_params", "background"),
}
_ONE_TOKEN: dict[str, dict[str, object]] = {RESPONSES: {"max_output_tokens": 1, "store": False}}


def run(args: argparse.Namespace) -> int:
    path = args.file or next((urls.pop() for urls in args.url if len(urls) > 1), None)
    if path is None:
        print("vllm-ascend-cache warm: the argument FILE is required", file=sys.stderr)
        return 2
    servers: list[_Server] = []
    started, status, error, name = time.monotonic(), 2, None, name_of(path)
    try:
        with open_input(path) as file:
            asyncio.run(_Run(args, file, servers).send_all())
        if not any(server.summary.num_lines or server.summary.error for server in servers):
            raise TraceError("it has no requests")
        status = max(2 if one.summary.error else int(one.summary.failed_lines > 0) for one in servers)
    except ServerError as problem:
        error = str(problem)
    except TraceError as problem:
        error = f"{name}: {problem}"
    except OSError as problem:
        error = f"{name}: {problem.strerror}"
    except KeyboardInterrupt:
        error, status = "interrupted", 128 + signal.SIGINT
    summaries = [(server.label, server.summary) for server in servers] or [("", Summary())]
    for _, summary in summaries:
        summary.seconds = round(time.monotonic() - started, 3)
        summary.failures.sort(key=lambda failure: failure["line"])
    _report(summaries, error, args.json)
    return status


def _report(summaries: list[tuple[str, Summary]], error: str | None, as_json: bool) -> None:
    if as_json:
        each = [dataclasses.asdict(summary) | {"error": error or summary.error} for _, summary in summaries]
        named = [{"url": label.removesuffix(": ")} | one for (label, _), one in zip(summaries, each, strict=True)]
        print(json.dumps(each[0] if len(each) == 1 else {"servers": named}, indent=2))
    for label, summary in summaries:
        if summary.num_lines and not as_json:
            print(label + summary.text())
    for problem in filter(None, [*(summary.error and label + summary.error for label, summary in summaries), error]):
        print(f"vllm-ascend-cache warm: {problem}", file=sys.stderr)


@dataclasses.dataclass
class _Server:
    client: Client
    # What its messages begin with.
    label: str
    summary: Summary = dataclasses.field(default_factory=Summary)
    default_model: str = ""


class _Run:
    """A server that cannot be used drops out, and the others go on."""

    def __init__(self, args: argparse.Namespace, file: io.BufferedReader, servers: list[_Server]) -> None:
        """It fills `servers`."""
        self._args, self._file, self._servers = args, file, servers
        self._lines = read_past_errors(file, MAX_REQUEST_LENGTH)
        options = {"cache_priority": args.priority, "cache_ttl": args.ttl}
        self._options = {name: value for name, value in options.items() if value is not None}
        # A pipe has none.
        self._size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        self._unreadable: TraceError | None = None
        self._senders: list[asyncio.Task[None]] = []

    @property
    def _usable(self) -> list[_Server]:
        return [server for server in self._servers if not server.summary.error]

    async def send_all(self) -> None:
        args = self._args
        async with clients_for(chain(*args.url), args.timeout, args.data_parallel_rank) as clients:
            self._servers += [_Server(client, f"{client.name}: " * (len(clients) > 1)) for client in clients]
            await asyncio.gather(*map(self._meet, self._servers))
            unit = "B" if self._size else "line"
            with tqdm(desc="Warming", total=self._size, unit=unit, unit_scale=True, leave=False, disable=None) as bar:
                self._senders = [
                    asyncio.create_task(self._sender(bar)) for _ in range(args.concurrency) if self._usable
                ]
                for outcome in await asyncio.gather(*self._senders, return_exceptions=True):
                    if isinstance(outcome, Exception):
                        raise outcome
        if self._unreadable:
            raise self._unreadable

    async def _meet(self, server: _Server) -> None:
        try:
            server.default_model = (await server.client.model(self._args.model)).id
        except ServerError as error:
            server.summary.error = str(error)

    async def _sender(self, bar: tqdm) -> None:
        try:
            for number, fields in self._lines:
                # The reader closes the file after the last line.
                position = self._file.tell() if self._size else 0
                await asyncio.gather(*(self._try(server, number, fields, bar) for server in self._usable))
                if not self._usable:
                    for sender in self._senders:
                        sender.cancel()
                    return
                bar.set_postfix_str(f"{self._usable[0].summary.warmed_lines:,} warmed", refresh=False)
                bar.update(max(0, position - bar.n) if self._size else 1)
        except TraceError as error:
            # The requests in flight may finish.
            self._unreadable = error

    async def _try(self, server: _Server, number: int, fields: dict[str, object] | TraceError, bar: tqdm) -> None:
        try:
            await self._send(server, number, fields)
        except ServerError as error:
            server.summary.error = str(error)
        except (TraceError, RequestError) as error:
            cause = str(error).removeprefix(f"line {number}: ")
            server.summary.add_failure(number, cause)
            bar.write(f"{server.label}line {number}: {cause}", sys.stderr)

    async def _send(self, server: _Server, number: int, fields: dict[str, object] | TraceError) -> None:
        if isinstance(fields, TraceError):
            raise fields
        request = read_request(number, fields)
        options = request.body.get("vllm_xargs") or {}
        if not isinstance(options, dict):
            raise TraceError("`vllm_xargs` must be a JSON object")
        if not request.stores:
            server.summary.skipped_lines += 1
            return
        body = {name: value for name, value in request.body.items() if name not in _DROPPED}
        body["model"] = self._args.model or body.get("model") or server.default_model
        # The device is the nearest, so this skips no cache, and makes the server say what each one gave.
        body["vllm_xargs"] = {**options, **self._options, "cache_from": DEVICE}
        body |= _ONE_TOKEN.get(request.path, {"max_tokens": 1})
        # A budget for thinking must be below `max_tokens`, and changes only the answer.
        if isinstance(thinking := body.get("thinking"), dict) and "budget_tokens" in thinking:
            del body["thinking"]
        bodies, prompt = [body], body.get("prompt")
        if request.path == COMPLETIONS and isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            # A server reports the hits of only one prompt.
            bodies = [body | {"prompt": one} for one in prompt]
        for one in bodies:
            server.summary.add_reply(await server.client.generate(request.path, one))
        server.summary.warmed_lines += 1
