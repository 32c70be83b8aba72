"""Entries in Valkey or Redis.

An entry is one hash, so it lies in one cluster slot and expires or is evicted whole. Its fields are small and travel
a few at a time, so that no command nears the server's limits on a value or on a client's buffers, or holds it up.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from valkey import Valkey, exceptions

from vllm_ascend_cache.storage.base import Usage
from vllm_ascend_cache.storage.epochs import new_epoch
from vllm_ascend_cache.storage.format import (
    EPOCH_BYTES,
    HEADER_BYTES,
    VERSION,
    Damaged,
    StorageKey,
    header_for,
    parse,
    verify,
    verify_is,
)
from vllm_ascend_cache.storage.valkey_direct import Unexpected, receive
from vllm_ascend_cache.storage.valkey_nodes import NO_SENTINEL, Nodes, Refused

PREFIX = f"vllm-ascend-cache:v{VERSION}:"

# Half of the least that `proto-max-bulk-len` can be set to.
_PART_BYTES = 512 << 10
_PARTS_PER_COMMAND = 8
# What a writer that is killed leaves behind is gone after this long.
_UNFINISHED_SECONDS = 60
_BLOCKS = f"{PREFIX}block:"


class _Gone(Exception):
    """The entry is absent, or was evicted while it was being read."""


class ValkeyStore:
    """A `StorageBackend` in the keys that begin with `PREFIX`. It touches no others."""

    def __init__(self, url: str, timeout: float, ttl: int) -> None:
        self.nodes = Nodes(url, timeout)
        self._ttl = ttl
        self._guarded = self.nodes.translating_errors

    def maintain(self) -> None:
        """Succeeds only if every primary answers, and we may use our keys."""
        with self._guarded():
            for client in self.nodes.primaries():
                client.ping()
            client = self.nodes.client_for(PREFIX)
            try:
                client.exists(PREFIX)
            except exceptions.ResponseError as error:
                if "unknown command" in str(error) and "sentinel_masters" in _info(client):
                    raise Refused(f"{self.nodes.name} is a Sentinel. {NO_SENTINEL}.") from None
                raise

    def advice(self) -> str | None:
        """What the server's settings will do to a cache, where we are allowed to ask."""
        with self._guarded():
            info = _info(self.nodes.primaries()[0])
        if info.get("role") == "slave":
            return "is a replica, so it takes no new blocks; give an address that always leads to the primary"
        if not info.get("maxmemory", 1):
            return "has no maxmemory, so only expiry bounds its size"
        if info.get("maxmemory_policy") == "noeviction":
            return "has maxmemory-policy noeviction, so once full it takes no new blocks; use volatile-lru"
        return None

    def epoch(self, namespace: bytes) -> bytes:
        key = _epoch_key(namespace)
        with self._guarded():
            client = self.nodes.client_for(key)
            while not (epoch := client.get(key)) or len(epoch) != EPOCH_BYTES:
                if epoch is not None:
                    client.delete(key)
                client.set(key, new_epoch(), ex=self._ttl, nx=True)
            return epoch

    def find_epoch(self, namespace: bytes) -> bytes | None:
        with self._guarded():
            epoch = self.nodes.client_for(key := _epoch_key(namespace)).get(key)
        return epoch if epoch and len(epoch) == EPOCH_BYTES else None

    def renew_epoch(self, namespace: bytes, reset_time: int = 0) -> None:
        """The old entries expire, or are evicted first."""
        with self._guarded():
            client = self.nodes.client_for(key := _epoch_key(namespace))
            try:
                client.set(key, new_epoch(reset_time), ex=self._ttl)
            except exceptions.ResponseError:
                # A deletion works on a server that is out of memory too.
                client.delete(key)
                raise

    def contains(self, identities: Sequence[StorageKey]) -> list[bool]:
        return self._for_each([_key(one.name) for one in identities], lambda batch, key: batch.exists(key))

    def refresh(self, identities: Sequence[StorageKey]) -> list[bool]:
        # The tail first, so that the head outlives it; and the epoch outlives them all.
        keys = [*(_key(one.name) for one in reversed(identities)), _epoch_key(identities[0].namespace)]
        return self._for_each(keys, lambda batch, key: batch.expire(key, self._ttl))[-2::-1]

    def read_into(self, identity: StorageKey, payload: Sequence[memoryview]) -> bool:
        key, header = _key(identity.name), memoryview(bytearray(HEADER_BYTES))
        with self._guarded(), suppress(Unexpected, Damaged):
            with closing(receive(self.nodes.client_for(key), key, _batches(header, payload))) as fields:
                verify_is(identity, bytes(next(fields)), fields)
            return True

        # Through the client, which tells what is wrong, and takes fields that were cut elsewhere.
        def check(header: bytes, parts: Iterator[bytes]) -> None:
            verify_is(identity, header, _scatter(parts, payload))

        return self._read(identity.name, check)

    def write(self, identity: StorageKey, payload: Sequence[memoryview]) -> None:
        key = _key(identity.name)
        # The braces put both keys in one slot, as RENAME requires.
        unfinished = f"{PREFIX}part:{{{identity.name}}}:{secrets.token_hex(8)}"
        batches = _batches(memoryview(header_for(identity, payload)), payload)
        with self._guarded():
            client = self.nodes.client_for(key)
            try:
                for batch in batches:
                    commands = client.pipeline(transaction=True)
                    commands.hset(unfinished, mapping=batch)
                    commands.expire(unfinished, _UNFINISHED_SECONDS)
                    commands.execute()
                if client.hlen(unfinished) != sum(map(len, batches)):
                    raise exceptions.OutOfMemoryError("the server evicted a block while it was being written")
                commands = client.pipeline(transaction=True)
                commands.renamenx(unfinished, key)
                commands.expire(key, self._ttl)
                commands.unlink(unfinished)
                commands.execute()
            except exceptions.ResponseError:
                client.unlink(unfinished)
                raise

    def close(self) -> None:
        self.nodes.close()

    def usage(self) -> Usage:
        with self._guarded():
            sizes = [size for client, key in self._scan(_BLOCKS) if (size := _size(client, key)) is not None]
        return Usage(len(sizes), sum(sizes))

    def verify(self) -> Iterator[tuple[str, str | None]]:
        with self._guarded():
            for _, key in self._scan(_BLOCKS):
                name = key.removeprefix(_BLOCKS).strip("{}")
                try:
                    if self._read(name, partial(verify, name)):
                        yield name, None
                except Damaged as problem:
                    yield name, str(problem)

    def clear(self) -> Usage:
        with self._guarded():
            sizes = [_size(client, key) or 0 for client, key in self._scan(_BLOCKS)]
            for client, key in self._scan(PREFIX):
                client.unlink(key)
        return Usage(len(sizes), sum(sizes))

    def _for_each(self, keys: Sequence[str], add_command: Callable[[Any, str], object]) -> list[bool]:
        """One command for each key, since one with several would cross slots; and one round trip for each node."""
        with self._guarded():
            by_node = defaultdict(list)
            for key in keys:
                by_node[self.nodes.client_for(key)].append(key)
            answers: dict[str, object] = {}
            for client, own in by_node.items():
                batch = client.pipeline(transaction=False)
                for key in own:
                    add_command(batch, key)
                answers.update(zip(own, batch.execute(), strict=True))
        return [bool(answers[key]) for key in keys]

    def _read(self, name: str, check: Callable[[bytes, Iterator[bytes]], object]) -> bool:
        key = _key(name)
        with self._guarded():
            client = self.nodes.client_for(key)
            try:
                fields = _fields(client, key)
                check(next(fields), fields)
            except _Gone:
                return False
            except Damaged:
                client.unlink(key)
                raise
        return True

    def _scan(self, prefix: str) -> Iterator[tuple[Valkey, str]]:
        for client in self.nodes.primaries():
            # SCAN may return a key more than once.
            for key in set(client.scan_iter(f"{prefix}*", count=1000)):
                yield client, key.decode(errors="replace")


def _info(client: Any) -> dict[str, Any]:
    """Empty without the permission."""
    try:
        return client.info()
    except exceptions.ResponseError:
        return {}


def _key(name: str) -> str:
    return f"{_BLOCKS}{{{name}}}"


def _epoch_key(namespace: bytes) -> str:
    return f"{PREFIX}epoch:{namespace.hex()}"


def _batches(header: memoryview, payload: Sequence[memoryview]) -> list[dict[str, memoryview]]:
    """An entry's fields, by the command that they travel in."""
    parts = (view[start : start + _PART_BYTES] for view in payload for start in range(0, len(view), _PART_BYTES))
    fields = [("header", header), *((str(index), part) for index, part in enumerate(parts))]
    return [dict(fields[start : start + _PARTS_PER_COMMAND]) for start in range(0, len(fields), _PARTS_PER_COMMAND)]


def _fields(client: Any, key: str) -> Iterator[bytes]:
    """The header, then each part."""
    try:
        count = client.hlen(key)
    except exceptions.ResponseError as error:
        if "WRONGTYPE" in str(error):
            raise Damaged("it is not a hash") from None
        raise
    if not count:
        raise _Gone
    for start in range(0, count, _PARTS_PER_COMMAND):
        names = [
            str(index - 1) if index else "header" for index in range(start, min(count, start + _PARTS_PER_COMMAND))
        ]
        values = client.hmget(key, names)
        if None in values:
            raise Damaged("a part of it is missing") if any(values) or client.hlen(key) == count else _Gone
        yield from values


def _size(client: Any, key: str) -> int | None:
    try:
        header = client.hget(key, "header")
        return None if header is None else HEADER_BYTES + parse(header).payload_bytes
    except Damaged:
        return 0
    except exceptions.ResponseError as error:
        if "WRONGTYPE" in str(error):
            return 0
        raise


def _scatter(parts: Iterable[bytes], payload: Sequence[memoryview]) -> Iterator[bytes]:
    """Copy `parts` into `payload` as they pass, wherever either is cut. They must fill it exactly."""
    views, room = iter(payload), memoryview(b"")
    for part in parts:
        rest = memoryview(part)
        while rest:
            if not room and not (room := next(views, room)):
                raise Damaged("it is longer than a block")
            size = min(len(rest), len(room))
            room[:size] = rest[:size]
            room, rest = room[size:], rest[size:]
        yield part
    if room or any(views):
        raise Damaged("it is shorter than a block")
