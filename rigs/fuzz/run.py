"""Runs the fuzzer against one server."""

import itertools
import json
import reprlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import pytest

from rigs.fuzz.requests import Requests, chat

WAVE = 12
SECONDS_UNTIL_HUNG = 180

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel = 60, 7


class Outcome(NamedTuple):
    status: int
    # Of an error. In a stream, one can follow the status 200.
    message: str | None
    late_status: int | None = None


class Report(NamedTuple):
    statuses: Counter
    # The request, briefly, with each error that is no plain refusal.
    failures: list[tuple[str, Outcome]]


def fuzz(server, target, seed, count):
    """Raises AssertionError if the engine dies, a request hangs or the witness's answer changes."""
    requests = Requests(seed, server.client.get("/openapi.json").json(), target)
    pending, report = itertools.islice(requests, count), Report(Counter(), [])
    expected = {model: _witness(server, target, model, None) for model in target.models}
    with ThreadPoolExecutor(WAVE + 1) as pool:
        for number in itertools.count():
            if not (wave := list(itertools.islice(pending, WAVE))):
                return report
            sent = [pool.submit(send, server, request.route, request.body) for request in wave]
            # In turn, it reads the blocks that the others share, and computes its own beside them.
            salt = f"{seed}-{number}" if number % 2 else None
            model = target.models[number // 2 % len(target.models)]
            witness = pool.submit(_witness, server, target, model, salt)
            names = [f"{one.route} stream={one.body['stream']!r:.9} {_brief.repr(one.changes)}" for one in wave]
            context = f"in wave {number} of seed {seed}:\n" + "\n".join(names)
            hung = [name for name, one in zip(names, sent, strict=True) if one.exception()]
            assert witness.exception() is None, f"{witness.exception()!r} {context}\n{_engine_errors(server)}"
            assert not hung, f"no answer to {hung} {context}"
            tokens, logprobs = witness.result()
            assert tokens == expected[model][0], f"the witness changed {context}"
            assert logprobs == pytest.approx(expected[model][1], abs=0.02), f"the witness changed {context}"
            for name, outcome in zip(names, (one.result() for one in sent), strict=True):
                report.statuses[outcome.late_status or outcome.status] += 1
                if outcome.status >= 500 or outcome.late_status:
                    report.failures.append((name, outcome))


def send(server, route, body):
    """Unlike httpx, `json.dumps` writes NaN and lone surrogates, as a careless client would."""
    # The server drops a connection after an unhandled error, so none is used twice.
    headers = {"Content-Type": "application/json", "Connection": "close"}
    try:
        response = server.client.post(route, content=json.dumps(body), headers=headers, timeout=SECONDS_UNTIL_HUNG)
    except httpx.RemoteProtocolError as error:
        return Outcome(200, str(error), 500)
    if response.status_code != 200:
        return Outcome(response.status_code, response.text)
    events = (json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {"))
    for error in filter(None, (event.get("error") for event in events)):
        return Outcome(200, json.dumps(error), error.get("code", 500))
    return Outcome(200, None)


def _engine_errors(server):
    return "\n".join(line for line in server.log().splitlines() if "EngineCore" in line and "ERROR" in line)[-4000:]


def _witness(server, target, model, salt):
    options = dict(seed=7, temperature=0.9, max_tokens=6, ignore_eos=True, logprobs=True, return_token_ids=True)
    body = dict(model=model, messages=chat(target.text, target.picture), cache_salt=salt, **options)
    response = server.client.post(
        "/v1/chat/completions", json=body, headers={"Connection": "close"}, timeout=SECONDS_UNTIL_HUNG
    )
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice["token_ids"], [one["logprob"] for one in choice["logprobs"]["content"]]
