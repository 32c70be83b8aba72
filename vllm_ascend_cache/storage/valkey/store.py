"""Entries in Valkey or Redis.

An entry is one hash, so it lies in one cluster slot and expires or is evicted whole. Its fields are small and travel
a few at a time, so that no command nears the server's limits on a value or on a client's buffers, or holds it up.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import groupby, islice, zip_longest
from operator import itemgetter
from typing import cast

from valkey import Valkey, exceptions
from valkey.client import Pipeline

from vllm_ascend_cache.storage.base import Entry, StorageBackend, Usage
from vllm_ascend_cache.storage.blobs import Blob
from vllm_ascend_cache.storage.format import (
    HEADER_BYTES,
    Damaged,
    StorageKey,
    header_for,
    parse_if_whole,
    verify,
    verify_is,
)
from vllm_ascend_cache.storage.tags import Tag
from vllm_ascend_cache.storage.valkey.blobs import PREFIX, BlobKeys, blob_key, scan_keys
from vllm_ascend_cache.storage.valkey.direct import Unexpected, receive
from vllm_ascend_cache.storage.valkey.fields import Cursor, names_by_command, values_by_command
from vllm_ascend_cache.storage.valkey.nodes import NO_SENTINEL, Nodes, Refused

# What a writer that is killed leaves behind is gone after this long.
_UNFINISHED_SECONDS = 60
_KEYS_PER_BATCH = 256
_POLICY = "volatile-lru"
_HARM_OF_POLICIES = {
    "noeviction": "once full it takes no new blocks",
    "allkeys": "once full it can evict the record of erasures, which costs every salted entry",
    "volatile": "once full it can evict blocks that are still being written, so writes fail",
}
_BLOCKS = f"{PREFIX}block:"


class _Gone(Exception):
    """The entry is absent, or was evicted while it was being read."""


class ValkeyStore(StorageBackend):
    """It lies in the keys that begin with `PREFIX`, and touches no others."""

    def __init__(self, url: str, timeout: float, ttl: int) -> None:
        self.nodes = Nodes(url, timeout)
        super().__init__(BlobKeys(self.nodes, ttl), ttl)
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
            return next(filter(None, (_advice(_info(client)) for client in self.nodes.primaries())), None)

    def contains(self, identities: Sequence[StorageKey]) -> list[bool]:
        return self._for_each([_key(one.name) for one in identities], lambda batch, key: batch.exists(key))

    def refresh(self, identities: Sequence[StorageKey]) -> list[bool]:
        # The tail is renewed first, so that the head outlives it, and the epoch outlives them all.
        keys = [*(_key(one.name) for one in reversed(identities)), blob_key(Blob("epoch", identities[0].namespace))]
        return self._for_each(keys, lambda batch, key: batch.expire(key, self._ttl))[-2::-1]

    def prioritize(self, identities: Sequence[StorageKey], priority: int, ttl: float) -> None:
        """The server's own policy evicts."""

    def read_into(self, identity: StorageKey, payload: Sequence[memoryview]) -> bool:
        key, header = _key(identity.name), memoryview(bytearray(HEADER_BYTES))
        with self._guarded(), suppress(Unexpected, Damaged):
            with closing(receive(self.nodes.client_for(key), key, header, payload)) as fields:
                verify_is(identity, bytes(next(fields)), fields)
            return True

        # The fallback reads through the client, which tells what is wrong.
        def check(header: bytes, parts: Iterator[bytes]) -> None:
            verify_is(identity, header, _scatter(parts, payload))

        with self._guarded():
            return _read(self.nodes.client_for(key), key, check)

    def write(self, identity: StorageKey, payload: Sequence[memoryview], tag: Tag | None = None) -> None:
        key = _key(identity.name)
        # The braces put both keys in one slot, as RENAME requires.
        unfinished = f"{PREFIX}part:{{{identity.name}}}:{secrets.token_hex(8)}"
        batches, num_fields = values_by_command(header_for(identity, payload, tag), payload), 0
        with self._guarded():
            client = self.nodes.client_for(key)
            try:
                for batch in batches:
                    commands = client.pipeline(transaction=True)
                    commands.hset(unfinished, mapping=batch)
                    commands.expire(unfinished, _UNFINISHED_SECONDS)
                    commands.execute()
                    num_fields += len(batch)
                if client.hlen(unfinished) != num_fields:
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

    def scan(self, with_times: bool = False) -> Iterator[list[Entry]]:
        """An entry's last use follows from the time that it has left to live."""
        ttl_of = cache(lambda namespace: self.model(namespace).ttl or self._ttl)

        def entry(key: str, field: bytes, seconds_left: object) -> Entry:
            if (header := parse_if_whole(field)) is None:
                return Entry(_name(key), None, 0)
            last_used = None
            # It is an error if the user may not ask.
            if isinstance(seconds_left, int) and seconds_left >= 0:
                last_used = time.time() - max(0, ttl_of(header.identity.namespace) - seconds_left)
            return Entry(_name(key), header, HEADER_BYTES + header.payload_bytes, last_used)

        with self._guarded():
            for client, pairs in groupby(scan_keys(self.nodes, _BLOCKS), itemgetter(0)):
                while keys := [key for _, key in islice(pairs, _KEYS_PER_BATCH)]:
                    batch = self.nodes.without_touching(client).pipeline(transaction=False)
                    for key in keys:
                        batch.hmget(key, ["header"])
                    for key in keys if with_times else ():
                        batch.ttl(key)
                    replies = batch.execute(raise_on_error=False)
                    rows = zip_longest(keys, map(_header, replies[: len(keys)]), replies[len(keys) :])
                    yield [entry(key, field, left) for key, field, left in rows if field is not None]

    def remove(self, names: Sequence[str]) -> None:
        self._for_each(list(map(_key, names)), lambda batch, key: batch.unlink(key))

    def usage(self) -> Usage:
        sizes = [entry.num_bytes for entries in self.scan() for entry in entries]
        return Usage(len(sizes), sum(sizes))

    def verify(self) -> Iterator[tuple[str, str | None]]:
        with self._guarded():
            for client, key in scan_keys(self.nodes, _BLOCKS):
                name = _name(key)
                try:
                    if _read(self.nodes.without_touching(client), key, partial(verify, name)):
                        yield name, None
                except Damaged as problem:
                    yield name, str(problem)

    def clear(self) -> Usage:
        usage = self.usage()
        with self._guarded():
            keys = [key for _, key in scan_keys(self.nodes, f"{PREFIX}[bp]")]
        for start in range(0, len(keys), _KEYS_PER_BATCH):
            self._for_each(keys[start : start + _KEYS_PER_BATCH], lambda batch, key: batch.unlink(key))
        return usage

    def _for_each(self, keys: Sequence[str], add_command: Callable[[Pipeline, str], object]) -> list[bool]:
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


def _read(client: Valkey, key: str, check: Callable[[bytes, Iterator[bytes]], object]) -> bool:
    try:
        fields = _fields(client, key)
        check(next(fields), fields)
    except _Gone:
        return False
    except Damaged:
        client.unlink(key)
        raise
    return True


def _advice(info: dict[str, object]) -> str | None:
    policy = str(info.get("maxmemory_policy", _POLICY))
    if info.get("role") == "slave":
        return "is a replica, so it takes no new blocks; give an address that always leads to the primary"
    if not info.get("maxmemory", 1):
        return f"has no maxmemory, so only expiry bounds its size; set one, with maxmemory-policy {_POLICY}"
    if policy != _POLICY:
        harm = _HARM_OF_POLICIES.get(policy.partition("-")[0], "it may evict what it should keep")
        return f"has maxmemory-policy {policy}, so {harm}; use {_POLICY}"
    return None


def _info(client: Valkey) -> dict[str, object]:
    """Empty without the permission."""
    try:
        return cast("dict[str, object]", client.info())
    except exceptions.ResponseError:
        return {}


def _key(name: str) -> str:
    return f"{_BLOCKS}{{{name}}}"


def _name(key: str) -> str:
    return key.removeprefix(_BLOCKS).strip("{}")


def _fields(client: Valkey, key: str) -> Iterator[bytes]:
    """The header, then each part."""
    try:
        count = cast(int, client.hlen(key))
    except exceptions.ResponseError as error:
        if "WRONGTYPE" in str(error):
            raise Damaged("it is not a hash") from None
        raise
    if not count:
        raise _Gone
    for names in names_by_command(count):
        values = cast("list[bytes]", client.hmget(key, names))
        if None in values:
            raise Damaged("a part of it is missing") if any(values) or client.hlen(key) == count else _Gone
        yield from values


def _header(reply: list[bytes | None] | Exception) -> bytes | None:
    """None if the entry has gone."""
    if not isinstance(reply, Exception):
        return reply[0]
    if "WRONGTYPE" in str(reply):
        return b""
    raise reply


def _scatter(parts: Iterable[bytes], payload: Sequence[memoryview]) -> Iterator[bytes]:
    """Copy `parts` into `payload` as they pass, wherever either is cut. They must fill it exactly."""
    cursor = Cursor(payload)
    for part in parts:
        rest = memoryview(part)
        for piece in cursor.take(len(part)):
            piece[:], rest = rest[: len(piece)], rest[len(piece) :]
        yield part
    cursor.finish()
