"""The one address of a host: it checks the key, and sends each request to the replica that the router names."""

import asyncio
import hmac
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

import aiohttp
from aiohttp import hdrs, web

from vllm_ascend_cache.tools.client import REPLICAS
from vllm_ascend_cache.tools.serve import metrics
from vllm_ascend_cache.tools.serve.forwarding import Forwarder, error
from vllm_ascend_cache.tools.serve.routing import LARGEST_BODY, Routing
from vllm_ascend_cache.tools.serve.service import Service

# These change an engine, so every replica must get them.
_FOR_ALL = re.compile(
    r"/(v1/(un)?load_lora_adapter|reset_\w+|sleep|wake_up|pause|resume|(inference/v1/)?abort_requests|\w+_profile"
    r"|collective_rpc|set_metrics_level|release_kv_cache_memory|\w*weight\w*)/?"
)
_ONE_REPLICA = re.compile(rf"{REPLICAS}/(\d{{1,2}})(/.*)", re.DOTALL)
# A stored response lies on one replica, and the others answer 404.
_STORED = "/v1/responses"


def key_headers(keys: Sequence[str]) -> dict[str, str]:
    """What the replicas need."""
    return {hdrs.AUTHORIZATION: f"Bearer {keys[0]}"} if keys else {}


class Front:
    def __init__(
        self, replicas: Sequence[Service], routing: Routing | None, keys: Sequence[str], session: aiohttp.ClientSession
    ) -> None:
        self._replicas, self._routing, self._keys, self._session = replicas, routing, keys, session
        self._num_in_flight: Counter[Service] = Counter()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=LARGEST_BODY, handler_args={"auto_decompress": False})
        app.router.add_route("*", "/{path:.*}", self._handle)
        return app

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        is_read = request.method in (hdrs.METH_GET, hdrs.METH_HEAD)
        if is_read and request.path == "/health":
            return web.Response() if any(one.is_ready for one in self._replicas) else _none_is_ready()
        # A browser's question for CORS never has a key. So it gets no body, no router and no WebSocket.
        is_preflight = request.method == hdrs.METH_OPTIONS
        if self._keys and not is_preflight and not self._has_a_key(request.headers):
            return error(401, "Unauthorized: send the API key as `Authorization: Bearer KEY`.")
        if is_read and request.path == REPLICAS:
            return web.json_response({"replicas": [one.url for one in self._replicas]})
        if is_read and request.path == "/metrics":
            return await metrics.of_all(self._replicas, self._session)
        if (request.content_length or 0) > LARGEST_BODY:
            return error(413, f"A request may have {LARGEST_BODY >> 20} MiB at most.")
        if not _is_text(request.raw_headers):
            return error(400, "A header must be UTF-8.")
        body, path = b"" if is_preflight else await request.read(), request.rel_url.raw_path_qs
        named = _ONE_REPLICA.fullmatch(path)
        forwarder = Forwarder(request, named[2] if named else path, body, self._session, key_headers(self._keys))
        if named:
            if int(named[1]) >= len(self._replicas):
                return error(404, f"There are {len(self._replicas)} replica(s), counted from 0.")
            return await self._to_one(request, forwarder, [self._replicas[int(named[1])]])
        if request.method == hdrs.METH_POST and _FOR_ALL.fullmatch(request.path):
            return await self._to_all(forwarder)
        routing = None if is_preflight else self._routing
        async with routing.choice_for(request, body) if routing else nullcontext() as number:
            # The others stand in while the router is down, or has yet to hear that its choice is.
            chosen = None if number is None else self._replicas[number]
            order = sorted(self._replicas, key=lambda one: (one is not chosen, self._num_in_flight[one]))
            return await self._to_one(request, forwarder, order)

    def _has_a_key(self, headers: Mapping[str, str]) -> bool:
        """Anthropic's clients send theirs as `X-Api-Key`."""
        scheme, _, token = headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return any(hmac.compare_digest(_bytes(one), _bytes(key)) for one in given for key in self._keys)

    async def _to_one(self, request: web.Request, forwarder: Forwarder, order: Sequence[Service]) -> web.StreamResponse:
        ready = [replica for replica in order if replica.is_ready]
        for replica in ready:
            self._num_in_flight[replica] += 1
            try:
                if request.method == hdrs.METH_GET and request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
                    return await forwarder.join_sockets(replica.url)
                answer = await forwarder.send(replica.url)
                if answer.status != 404 or replica is ready[-1] or not request.path.startswith(_STORED):
                    return await forwarder.pass_back(answer)
                answer.close()
            except aiohttp.ClientConnectorError:
                continue
            except aiohttp.ClientError:
                # It is not sent again, since it may be what ended the replica.
                return error(502, f"{replica.name} ended before it answered.")
            finally:
                self._num_in_flight[replica] -= 1
        return _none_is_ready()

    async def _to_all(self, forwarder: Forwarder) -> web.StreamResponse:
        """The client gets the worst answer."""
        if down := [replica.name for replica in self._replicas if not replica.is_ready]:
            return error(503, f"Every replica must get this request, and {', '.join(down)} is down. None got it.")

        async def ask(replica: Service) -> web.Response:
            try:
                async with await forwarder.send(replica.url) as answer:
                    return web.Response(
                        status=answer.status, body=await answer.read(), content_type=answer.content_type
                    )
            except aiohttp.ClientError:
                return error(502, f"{replica.name} ended before it answered.")

        return max(await asyncio.gather(*map(ask, self._replicas)), key=lambda answer: answer.status)


def _none_is_ready() -> web.Response:
    return error(503, "No replica is ready for this request.")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _is_text(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Other bytes could not be passed on unchanged, and two salts might become one."""
    return all(value == value.decode(errors="ignore").encode() for _, value in headers)
