"""Talks to a running server through its OpenAI-compatible API. No error from here holds a credential."""

import asyncio
import base64
import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

import aiohttp
import msgspec

_KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
_CONNECT_SECONDS = 10
# The waits before each new try, if the server is busy or has closed an idle connection.
_RETRY_SECONDS = (0.2, 1, 4)
_BUSY = (429, 502, 503)
_LONGEST_MESSAGE = 300
_T = TypeVar("_T")


class ServerError(Exception):
    """No request can succeed: the address or the key is wrong, or the server is down."""


class RequestError(Exception):
    """One request failed."""


class Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[Model]


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    prompt_tokens_details: _Details | None = None


class _TransferParams(msgspec.Struct):
    ascend_cache_hits: dict[str, int] | None = None


class Reply(msgspec.Struct):
    """A completion or a chat completion."""

    usage: _Usage
    choices: list[dict[str, Any]]
    kv_transfer_params: _TransferParams | None = None

    @property
    def hits(self) -> dict[str, int] | None:
        """The tokens that each cache gave, for a request with `cache_from`. None from a server without the plugin."""
        return self.kv_transfer_params.ascend_cache_hits if self.kv_transfer_params else None

    @property
    def num_cached_tokens(self) -> int | None:
        """None if the server does not say."""
        if self.hits is not None:
            return sum(self.hits.values())
        return self.usage.prompt_tokens_details.cached_tokens if self.usage.prompt_tokens_details else None


class Address(NamedTuple):
    # The scheme, the host and the port. Only this part may be shown.
    origin: str
    prefix: str
    query: str
    authorization: str | None
    # Where `authorization` came from.
    source: str | None
    secrets: tuple[str, ...]

    @classmethod
    def parse(cls, url: str, environ: Mapping[str, str]) -> "Address":
        """Raises ServerError."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            # An @ further on is the end of a password that has a /, ? or # in it.
            is_valid = parts.hostname and parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        except ValueError:
            is_valid = False
        if not is_valid or parts.scheme not in ("http", "https"):
            raise ServerError("the URL is not valid; use the form http://HOST:PORT, and percent-encode a password")
        origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        prefix = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", parts.path, count=1)
        place = origin, prefix, parts.query and f"?{parts.query}"
        if parts.username or parts.password:
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            token = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
            return cls(*place, f"Basic {token}", "the URL", (token, password or user, parts.query))
        for name in _KEY_VARIABLES:
            if key := environ.get(name, "").strip():
                if not key.isprintable():
                    raise ServerError(f"{name} has a line break or another control character in it")
                return cls(*place, f"Bearer {key}", name, (key, parts.query))
        return cls(*place, None, None, (parts.query,))


class Client:
    def __init__(self, session: aiohttp.ClientSession, address: Address, timeout: float) -> None:
        self._session, self._address, self._timeout = session, address, timeout

    async def models(self) -> list[Model]:
        """The base model first. Raises ServerError."""
        try:
            models = await self._call("/v1/models", None, _Models, min(self._timeout, _CONNECT_SECONDS))
        except RequestError as error:
            raise ServerError(f"{self._address.origin} does not list its models at /v1/models: {error}") from None
        if not models.data:
            raise ServerError(f"{self._address.origin} serves no model")
        return models.data

    async def version(self) -> str | None:
        """vLLM's. A router may not pass the question on."""
        try:
            return (await self._call("/version", None, dict[str, str], _CONNECT_SECONDS)).get("version")
        except (RequestError, ServerError):
            return None

    async def generate(self, path: str, body: dict[str, Any]) -> Reply:
        """Raises RequestError or ServerError."""
        for seconds in _RETRY_SECONDS:
            try:
                return await self._call(path, body, Reply, self._timeout)
            except _Busy:
                await asyncio.sleep(seconds)
        return await self._call(path, body, Reply, self._timeout)

    async def _call(self, path: str, body: dict[str, Any] | None, kind: type[_T], seconds: float) -> _T:
        address = self._address
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                address.origin + address.prefix + path + address.query,
                json=body,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
                allow_redirects=False,
            ) as response:
                status, content = response.status, await response.read()
        except aiohttp.ClientConnectorError as error:
            raise ServerError(f"cannot connect to {address.origin}: {self._safe(str(error.os_error))}") from None
        except aiohttp.ConnectionTimeoutError:
            raise ServerError(f"cannot connect to {address.origin} within {_CONNECT_SECONDS} s") from None
        except asyncio.TimeoutError:
            raise RequestError(f"no answer came within {seconds:g} s") from None
        except aiohttp.ClientError as error:
            # Its text can hold the whole URL.
            raise _Busy(f"the connection failed ({type(error).__name__})") from None
        # A gateway can forbid one model or one request, and allow the others.
        if status == 401 or (status == 403 and body is None):
            problem = f"refuses the credentials in {address.source}" if address.source else "needs an API key"
            raise ServerError(f"{address.origin} {problem} (HTTP {status}); set {_KEY_VARIABLES[0]} to its key")
        if status != 200:
            raise (_Busy if status in _BUSY else RequestError)(f"HTTP {status}: {self._safe(_message(content))}")
        try:
            # Not msgspec's parser, which refuses the NaN that a faulty device can put among the logprobs.
            return msgspec.convert(json.loads(content), kind)
        except (ValueError, msgspec.ValidationError):
            raise RequestError("the answer is not in the form of OpenAI's API") from None

    def _safe(self, text: str) -> str:
        for secret in filter(None, self._address.secrets):
            text = text.replace(secret, "***")
        line = "".join(filter(str.isprintable, " ".join(text[: 10 * _LONGEST_MESSAGE].split())))
        return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]}..."


class _Busy(RequestError):
    """Another try may succeed."""


@asynccontextmanager
async def connect(url: str, timeout: float, data_parallel_rank: int | None) -> AsyncIterator[Client]:
    """Goes straight to the server, whatever proxy the environment names. Raises ServerError."""
    address = Address.parse(url, os.environ)
    headers = {"Authorization": address.authorization} if address.authorization else {}
    if data_parallel_rank is not None:
        headers["X-data-parallel-rank"] = str(data_parallel_rank)
    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Client(session, address, timeout)


def _message(content: bytes) -> str:
    text = content.decode(errors="replace")
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return text or "no reason is given"
