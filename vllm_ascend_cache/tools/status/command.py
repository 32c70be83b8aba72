"""Asks all the replicas at once, and prints their rows."""

import argparse
import asyncio
import dataclasses
import json
import sys
from collections import Counter, defaultdict, deque

from vllm_ascend_cache.request_options import CACHES
from vllm_ascend_cache.tools.client import Client, RequestError, ServerError, clients_for
from vllm_ascend_cache.tools.status.reading import Row, Samples, row_of, samples_of
from vllm_ascend_cache.tools.table import table

_SECONDS_TO_ANSWER = 5
_WINDOW_SECONDS = 60
_CLEAR_THE_SCREEN = "\x1b[H\x1b[J"


def run(args: argparse.Namespace) -> int:
    try:
        return asyncio.run(_report(args))
    except ServerError as error:
        print(f"vllm-ascend-cache status: {error}", file=sys.stderr)
        return 2


async def _report(args: argparse.Namespace) -> int:
    num_kept = max(1, round(_WINDOW_SECONDS / args.interval))
    history: dict[tuple[int, str], deque[Samples]] = defaultdict(lambda: deque(maxlen=num_kept))
    while True:
        # Anew each time, since a host that was down shows its replicas only once it is up.
        async with clients_for(args.urls, _SECONDS_TO_ANSWER) as clients:
            rows = await asyncio.gather(*(_row(one, history[at, one.name]) for at, one in enumerate(clients)))
        if args.json:
            print(json.dumps({"replicas": list(map(dataclasses.asdict, rows))}, indent=None if args.watch else 2))
        else:
            print(_CLEAR_THE_SCREEN * (args.watch and sys.stdout.isatty()) + _text(rows))
        if not args.watch:
            return int(any(not row.up or "down" in row.tiers.values() for row in rows))
        sys.stdout.flush()
        await asyncio.sleep(args.interval)


async def _row(client: Client, earlier: deque[Samples]) -> Row:
    try:
        now = samples_of(await client.metrics())
    except (ServerError, RequestError, ValueError) as error:
        earlier.clear()
        return Row(client.name, error="it has no metrics of vLLM" if isinstance(error, ValueError) else str(error))
    row = row_of(client.name, now, earlier[0] if earlier else Counter())
    earlier.append(now)
    return row


def _text(rows: list[Row]) -> str:
    caches = [cache for cache in CACHES if any(cache in row.hit_tokens for row in rows)]

    def cells(row: Row) -> dict[str, str]:
        if not row.up:
            return {"Replica": row.url, "State": "down"}

        def share(count: int | None) -> str:
            return f"{min(1, count / row.prompt_tokens):.0%}" if row.prompt_tokens and count is not None else "-"

        seconds, cause = row.mean_first_token_seconds, row.main_miss_cause
        return {
            "Replica": row.url,
            "State": "up",
            "Running": str(row.running),
            "Waiting": str(row.waiting),
            "First token": "-" if seconds is None else f"{seconds:.2f} s",
            "Hits": share(sum(row.hit_tokens.values())),
            **{cache.capitalize(): share(row.hit_tokens.get(cache)) for cache in caches},
            "Main miss": f"{''.join(filter(str.isprintable, cause))} {share(row.missed_tokens[cause])}"
            if cause
            else "-",
            "Tiers": "; ".join(f"{tier} {health}" for tier, health in row.tiers.items()) or "none",
        }

    grid = table(list(map(cells, rows)), left=("Replica", "State", "Main miss", "Tiers"))
    return "\n".join([grid, *(f"{row.url} is down: {row.error}" for row in rows if not row.up)])
