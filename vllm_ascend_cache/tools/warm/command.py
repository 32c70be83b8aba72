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
from contextlib import aclosing

from tqdm import tqdm

from vllm_ascend_cache.request_options import DEVICE
from vllm_ascend_cache.tools.client import Client, RequestError, ServerError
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
    summary, started, status = Summary(), time.monotonic(), 2
    name = name_of(args.file)
    try:
        with open_input(args.file) as file:
            asyncio.run(_Run(args, file, summary).send_all())
        if not summary.num_lines:
            raise TraceError("it has no requests")
        status = int(summary.failed_lines > 0)
    except ServerError as error:
        summary.error = str(error)
    except TraceError as error:
        summary.error = f"{name}: {error}"
    except OSError as error:
        summary.error = f"{name}: {error.strerror}"
    except KeyboardInterrupt:
        summary.error, status = "interrupted", 128 + signal.SIGINT
    summary.seconds = round(time.monotonic() - started, 3)
    summary.failures.sort(key=lambda failure: failure["line"])

    if args.json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
    elif summary.num_lines:
        print(summary.text())
    if summary.error:
        print(f"vllm-ascend-cache warm: {summary.error}", file=sys.stderr)
    return status


class _Run:
    def __init__(self, args: argparse.Namespace, file: io.BufferedReader, summary: Summary) -> None:
        self._args, self._file, self._summary = args, file, summary
        self._lines = read_past_errors(file, MAX_REQUEST_LENGTH)
        options = {"cache_priority": args.priority, "cache_ttl": args.ttl}
        self._options = {name: value for name, value in options.items() if value is not None}
        # A pipe has none.
        self._size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        self._unreadable: TraceError | None = None

    async def send_all(self) -> None:
        args = self._args
        async with aclosing(Client(args.url, args.timeout, args.data_parallel_rank)) as client:
            model = await client.model(args.model)
            unit = "B" if self._size else "line"
            with tqdm(desc="Warming", total=self._size, unit=unit, unit_scale=True, leave=False, disable=None) as bar:
                senders = [asyncio.create_task(self._sender(client, model.id, bar)) for _ in range(args.concurrency)]
                try:
                    await asyncio.gather(*senders)
                finally:
                    for sender in senders:
                        sender.cancel()
                    await asyncio.gather(*senders, return_exceptions=True)
        if self._unreadable:
            raise self._unreadable

    async def _sender(self, client: Client, default_model: str, bar: tqdm) -> None:
        try:
            for number, fields in self._lines:
                # The reader closes the file after the last line.
                position = self._file.tell() if self._size else 0
                try:
                    await self._send(client, default_model, number, fields)
                except (TraceError, RequestError) as error:
                    cause = str(error).removeprefix(f"line {number}: ")
                    self._summary.add_failure(number, cause)
                    bar.write(f"line {number}: {cause}", sys.stderr)
                bar.set_postfix_str(f"{self._summary.warmed_lines:,} warmed", refresh=False)
                bar.update(max(0, position - bar.n) if self._size else 1)
        except TraceError as error:
            # The requests in flight may finish.
            self._unreadable = error

    async def _send(
        self, client: Client, default_model: str, number: int, fields: dict[str, object] | TraceError
    ) -> None:
        if isinstance(fields, TraceError):
            raise fields
        request = read_request(number, fields)
        options = request.body.get("vllm_xargs") or {}
        if not isinstance(options, dict):
            raise TraceError("`vllm_xargs` must be a JSON object")
        if not request.stores:
            self._summary.skipped_lines += 1
            return
        body = {name: value for name, value in request.body.items() if name not in _DROPPED}
        body["model"] = self._args.model or body.get("model") or default_model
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
            self._summary.add_reply(await client.generate(request.path, one))
        self._summary.warmed_lines += 1
