"""Connections to a Valkey or Redis server, or to the primaries of a cluster."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from valkey import Connection, ConnectionPool, Valkey, exceptions
from valkey.connection import parse_url

from vllm_ascend_cache.storage.base import Unreachable
from vllm_ascend_cache.storage.valkey.cluster import Address, Cluster

SCHEMES = ("valkey", "valkeys", "redis", "rediss")
NO_SENTINEL = "Sentinel is not supported; give an address that always leads to the primary, or a node of a cluster"
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_check_hostname")


class Refused(Unreachable):
    """The server is there, and our credentials, its certificate or its kind will not do."""


class _Standalone(NamedTuple):
    client: Valkey

    def client_for(self, key: str) -> Valkey:
        return self.client

    def primaries(self) -> list[Valkey]:
        return [self.client]


class Nodes:
    def __init__(self, url: str, timeout: float) -> None:
        """Raises ValueError, with no part of `url`."""
        self._options: dict[str, Any] = _parse(url) | dict(
            socket_timeout=timeout, socket_connect_timeout=timeout, socket_keepalive=True
        )
        self._seed: Address = (self._options.pop("host"), self._options.pop("port", 6379))
        self.name = f"{self._seed[0]}:{self._seed[1]}"
        # The URL without its user, password and options.
        self.address = f"{urlsplit(url).scheme}://{self.name}/{self._options.get('db', 0)}"
        # By address, and by whether its reads count as uses.
        self._clients: dict[tuple[Address, bool], Valkey] = {}
        self._lock = threading.Lock()
        # Kept until something goes wrong.
        self._routes: Cluster | _Standalone | None = None
        # Any of these can tell the cluster's layout when the first node is lost.
        self._others: list[Address] = []

    def client_for(self, key: str) -> Valkey:
        return self._current_routes().client_for(key)

    def primaries(self) -> list[Valkey]:
        return self._current_routes().primaries()

    def without_touching(self, client: Valkey) -> Valkey:
        """A client of the same node whose reads leave the order of eviction alone, where the server allows that."""
        options = client.connection_pool.connection_kwargs
        return self._client_at((options["host"], options["port"]), touches=False)

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.connection_pool.disconnect()

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Into OSError and its subclasses, with no secret in the message or in a chained exception."""
        try:
            yield
        except (exceptions.ValkeyError, exceptions.ValkeyClusterException) as error:
            message, kind = f"{self.name}: {error}", _kind_of(error)
            for secret in filter(None, map(self._options.get, ("password", "ssl_password"))):
                message = message.replace(secret, "***")
            if not isinstance(error, exceptions.OutOfMemoryError):
                self._start_afresh()
            # A failed pipeline quotes its command, which may hold a block.
            raise kind(message if len(message) < 400 else f"{message[:100]} ... {message[-250:]}") from None

    def _start_afresh(self) -> None:
        """After a failover, open connections still lead to the old primary, which refuses writes for ever."""
        with self._lock:
            old, self._clients, self._routes = self._clients, {}, None
        for client in old.values():
            # The others end with their pool, once their threads are done with them.
            client.connection_pool.disconnect(inuse_connections=False)

    def _client_at(self, address: Address, touches: bool = True) -> Valkey:
        with self._lock:
            if (address, touches) not in self._clients:
                options = self._options.copy()
                if not touches:
                    options["valkey_connect_func"] = _connect_without_touching
                pool = ConnectionPool(host=address[0], port=address[1], **options)
                self._clients[address, touches] = Valkey(connection_pool=pool)
            return self._clients[address, touches]

    def _current_routes(self) -> Cluster | _Standalone:
        routes = self._routes
        if routes is None:
            routes = self._routes = self._discover()
        return routes

    def _discover(self) -> Cluster | _Standalone:
        seed, known = self._client_at(self._seed), [self._seed, *self._others]
        try:
            seed.execute_command("CLUSTER", "SLOTS")
        except exceptions.ResponseError as error:
            if isinstance(error, exceptions.AuthenticationWrongNumberOfArgsError) or "DB index" in str(error):
                raise
            # No cluster support, or no permission to ask.
            return _Standalone(seed)
        except exceptions.ValkeyError:
            if not self._others:
                raise
            known = self._others
        cluster = Cluster(known, self._client_at)
        self._others = [address for address in cluster.addresses() if address != self._seed]
        return cluster


def _connect_without_touching(connection: Connection) -> None:
    connection.on_connect()
    connection.send_command("CLIENT", "NO-TOUCH", "ON")
    # A server before 7.2 lacks the command, and a user may lack the permission.
    with suppress(exceptions.ResponseError):
        connection.read_response()


def _kind_of(error: Exception) -> type[OSError]:
    denied = (exceptions.AuthenticationError, exceptions.AuthorizationError, exceptions.NoPermissionError)
    if isinstance(error, denied) or any(word in str(error) for word in ("CERTIFICATE", "WRONGPASS", "DB index")):
        return Refused
    moved = (exceptions.ClusterError, exceptions.AskError, exceptions.TryAgainError)
    if isinstance(error, moved) or any(word in str(error) for word in ("MOVED ", "ASK ", "CLUSTERDOWN ", "MASTERDOWN")):
        return Unreachable
    # The server's other refusals, such as being out of memory, leave it fit to read from.
    return OSError if isinstance(error, exceptions.ResponseError) else Unreachable


def _parse(url: str) -> dict[str, Any]:
    """The keywords of a `ConnectionPool`, for which the client has no type."""
    scheme, separator, _ = url.partition("://")
    if separator and "sentinel" in scheme.lower():
        raise ValueError(NO_SENTINEL)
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
