"""Connections to a Valkey or Redis server, or to the primaries of a cluster."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, urlsplit

from valkey import ConnectionPool, Valkey, exceptions
from valkey.connection import parse_url
from valkey.crc import key_slot

from vllm_ascend_cache.storage.base import Unreachable

SCHEMES = ("valkey", "valkeys", "redis", "rediss")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_check_hostname")
_NUM_SLOTS = 16384

_Address = tuple[str, int]


class Refused(Unreachable):
    """The server is there, and our credentials or its certificate will not do."""


class Nodes:
    """`ValkeyCluster` is not used: it retries without a bound that we could set, and checks no TLS host names."""

    def __init__(self, url: str, timeout: float) -> None:
        """Raises ValueError, with no part of `url`."""
        self._options: dict[str, Any] = _parse(url) | dict(
            socket_timeout=timeout, socket_connect_timeout=timeout, socket_keepalive=True
        )
        self._seed: _Address = (self._options.pop("host"), self._options.pop("port", 6379))
        self.name = f"{self._seed[0]}:{self._seed[1]}"
        self._clients: dict[_Address, Valkey] = {}
        self._lock = threading.Lock()
        # The owner of each slot, until something goes wrong.
        self._owners: list[_Address] | None = None
        # Any of these can tell the cluster's layout when the first is lost.
        self._known = [self._seed]

    def client_for(self, key: str) -> Valkey:
        return self._client(self._layout()[key_slot(key.encode())])

    def primaries(self) -> list[Valkey]:
        return [self._client(address) for address in dict.fromkeys(self._layout())]

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.connection_pool.disconnect()

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Into OSError and its subclasses, with no secret in the message or in a chained exception."""
        try:
            yield
        except exceptions.ValkeyError as error:
            message, kind = f"{self.name}: {error}", _kind_of(error)
            for secret in filter(None, map(self._options.get, ("password", "ssl_password"))):
                message = message.replace(secret, "***")
            if issubclass(kind, Unreachable):
                self._owners = None
            # A failed pipeline quotes its command, which may hold a block.
            raise kind(message if len(message) < 400 else f"{message[:100]} ... {message[-250:]}") from None

    def _client(self, address: _Address) -> Valkey:
        with self._lock:
            if address not in self._clients:
                pool = ConnectionPool(host=address[0], port=address[1], **self._options)
                self._clients[address] = Valkey(connection_pool=pool)
            return self._clients[address]

    def _layout(self) -> list[_Address]:
        if owners := self._owners:
            return owners
        known = self._known
        try:
            ranges = self._client(known[0]).execute_command("CLUSTER", "SLOTS")
        except exceptions.ResponseError as error:
            if isinstance(error, exceptions.AuthenticationWrongNumberOfArgsError) or "DB index" in str(error):
                raise
            # No cluster support, or no permission to ask.
            ranges = [(0, _NUM_SLOTS - 1, (b"", known[0][1]))]
        except exceptions.ValkeyError:
            self._known = known[1:] + known[:1]
            raise

        def address(node: Any) -> _Address:
            return node[0].decode() if node[0] else known[0][0], node[1]

        by_slot = {slot: address(nodes[0]) for first, last, *nodes in ranges for slot in range(first, last + 1)}
        if len(by_slot) < _NUM_SLOTS:
            raise exceptions.ClusterDownError("some of the cluster's slots have no node")
        self._known = list(dict.fromkeys([known[0], self._seed, *(address(n) for _, _, *ns in ranges for n in ns)]))
        self._owners = owners = [by_slot[slot] for slot in range(_NUM_SLOTS)]
        return owners


def _kind_of(error: exceptions.ValkeyError) -> type[OSError]:
    denied = (exceptions.AuthenticationError, exceptions.AuthorizationError, exceptions.NoPermissionError)
    if isinstance(error, denied) or any(word in str(error) for word in ("CERTIFICATE", "WRONGPASS", "DB index")):
        return Refused
    moved = (exceptions.ClusterError, exceptions.AskError, exceptions.TryAgainError)
    if isinstance(error, moved) or any(word in str(error) for word in ("MOVED ", "ASK ", "CLUSTERDOWN ", "MASTERDOWN")):
        return Unreachable
    # The server's other refusals, such as being out of memory, leave it fit to read from.
    return OSError if isinstance(error, exceptions.ResponseError) else Unreachable


def _parse(url: str) -> dict[str, Any]:
    try:
        parts = urlsplit(url)
        options = dict(parse_url(url)) if parts.scheme in SCHEMES and parts.hostname else None
        is_plain = parts.path.strip("/").isdigit() or not parts.path.strip("/")
    except ValueError:
        options = None
    if options is None or not is_plain or parts.fragment:
        raise ValueError(
            f"use SCHEME://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE] with one of {', '.join(SCHEMES)}, "
            "and percent-encode any of @ : / ? # in the password"
        )
    is_tls = "connection_class" in options
    if not set(parse_qs(parts.query, keep_blank_values=True)) <= set(_TLS_OPTIONS if is_tls else ()):
        raise ValueError(f"the only options are {', '.join(_TLS_OPTIONS)}, with valkeys:// or rediss://")
    return ({"ssl_check_hostname": True} if is_tls else {}) | options
