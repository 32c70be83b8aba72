"""What the replicas' metrics tell the command: one page for the whole host, and the block size."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence

import aiohttp
from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from vllm_ascend_cache.tools.serve.service import POLL_SECONDS, Service

_BLOCK_SIZE = re.compile(r'^vllm:cache_config_info.*[{,]block_size="(\d+)"', re.MULTILINE)


class _Pages(Collector):
    def __init__(self, pages: Mapping[int, str]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for number, page in self._pages.items():
            for family in text_string_to_metric_families(page):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                into.samples += [one._replace(labels=one.labels | {"replica": str(number)}) for one in family.samples]
        return merged.values()


async def of_all(replicas: Sequence[Service], session: aiohttp.ClientSession) -> web.Response:
    """Each series has the label `replica`."""
    pages = await asyncio.gather(*(_page_of(replica, session) for replica in replicas))
    (registry := CollectorRegistry()).register(_Pages(dict(enumerate(pages))))
    return web.Response(body=await asyncio.to_thread(generate_latest, registry), content_type="text/plain")


async def block_size(replicas: Sequence[Service], session: aiohttp.ClientSession) -> str:
    """Waits for a replica to say. With a wrong one, the router would match nothing."""
    while True:
        for replica in replicas:
            if found := _BLOCK_SIZE.search(await _page_of(replica, session)):
                return found[1]
        await asyncio.sleep(POLL_SECONDS)


async def _page_of(replica: Service, session: aiohttp.ClientSession) -> str:
    """Empty if it is down."""
    if not replica.is_ready:
        return ""
    try:
        async with session.get(f"{replica.url}/metrics", timeout=aiohttp.ClientTimeout(5)) as answer:
            return await answer.text() if answer.ok else ""
    except (aiohttp.ClientError, asyncio.TimeoutError):
        return ""
