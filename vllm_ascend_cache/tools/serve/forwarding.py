"""Passes a request to a replica byte for byte, and its answer back as it comes."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict
from yarl import URL

# These describe one connection, and not the message.
_OWN_HEADERS = ("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "content-length")
_NOT_ADDED = (hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT)


def new_session() -> aiohttp.ClientSession:
    """Each request has its own connection, so one that fails to connect has surely not been sent."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=_NOT_ADDED,
    )


def error(status: int, message: str) -> web.Response:
    """In the form of vLLM's own."""
    return web.json_response({"error": {"message": message, "type": "error", "code": status}}, status=status)


class Forwarder:
    """Each method raises aiohttp.ClientConnectorError if nothing has been sent, and so another replica may be tried."""

    def __init__(
        self, request: web.Request, path: str, body: bytes, session: aiohttp.ClientSession, key: Mapping[str, str]
    ) -> None:
        self._request, self._path, self._body, self._session = request, path, body, session
        self._headers = _of_the_message(request.headers)
        self._headers.update(key)

    async def send(self, url: str) -> aiohttp.ClientResponse:
        target, method = URL(url + self._path, encoded=True), self._request.method
        return await self._session.request(
            method, target, data=self._body or None, headers=self._headers, allow_redirects=False
        )

    async def pass_back(self, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        """If the client hangs up, this task is cancelled, and the replica's connection closes with it."""
        response = web.StreamResponse(status=answer.status, headers=_of_the_message(answer.headers))
        response.content_length = answer.content_length
        try:
            async with answer:
                await response.prepare(self._request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            # An orderly end would pass half an answer off as a whole one.
            if transport := self._request.transport:
                transport.abort()
        return response

    async def join_sockets(self, url: str) -> web.StreamResponse:
        headers = [(name, value) for name, value in self._headers.items() if "sec-websocket" not in name.lower()]
        try:
            replica = await self._session.ws_connect(
                URL(url + self._path, encoded=True), headers=headers, max_msg_size=0
            )
        except aiohttp.WSServerHandshakeError as refusal:
            return error(refusal.status, "The replica has refused the WebSocket.")
        client = web.WebSocketResponse(max_msg_size=16 << 20)
        async with replica:
            await client.prepare(self._request)
            await asyncio.gather(_pump(client, replica), _pump(replica, client))
        return client


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _Socket, target: _Socket) -> None:
    with suppress(ConnectionError):
        while (message := await source.receive()).type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            await (target.send_str if isinstance(message.data, str) else target.send_bytes)(message.data)
        is_orderly = message.type is aiohttp.WSMsgType.CLOSE
        code = (message.data or aiohttp.WSCloseCode.OK) if is_orderly else aiohttp.WSCloseCode.GOING_AWAY
        await target.close(code=code, message=(message.extra or "").encode() if is_orderly else b"")


def _of_the_message(headers: Mapping[str, str]) -> "CIMultiDict[str]":
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _OWN_HEADERS)
