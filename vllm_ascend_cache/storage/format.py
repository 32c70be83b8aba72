"""The stored form of a block, the same on disk and in a shared store. docs/tier-format.md specifies it."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from blake3 import blake3
from xxhash import xxh3_128

from vllm_ascend_cache.storage.tags import TENANT_BYTES, TIME_BYTES, Tag

VERSION = 1
# A whole page, so that the payload is aligned.
HEADER_BYTES = 4096
NAMESPACE_BYTES, EPOCH_BYTES = 32, 16

# The kinds of checksum. Both are read, and only XXH3 is written, since it is several times faster.
BLAKE3, XXH3 = 0, 1

_MAGIC = b"VACBLOCK"
_CHECKSUM_BYTES = 32
_FIELDS = struct.Struct(f"<8sIHHQ{NAMESPACE_BYTES}s{EPOCH_BYTES}s")
_CHECKED_BYTES = HEADER_BYTES - _CHECKSUM_BYTES
_TAG_MAGIC = b"VACT"
_TAG = struct.Struct(f"4s{TENANT_BYTES}s{TIME_BYTES}s6x")
_TAG_OFFSET = _CHECKED_BYTES - _TAG.size


class Damaged(Exception):
    """Stored bytes are not the entry that they should be. The message says how."""


class StorageKey(NamedTuple):
    """All that says which block an entry holds."""

    namespace: bytes
    # Random, and replaced by a reset.
    epoch: bytes
    key: bytes

    @property
    def name(self) -> str:
        return blake3(b"".join(self)).hexdigest(20)


class Header(NamedTuple):
    identity: StorageKey
    payload_bytes: int
    checksum: int
    tag: Tag | None = None


def header_for(identity: StorageKey, payload: Sequence[memoryview], tag: Tag | None = None) -> bytes:
    size = sum(map(len, payload))
    fields = _FIELDS.pack(_MAGIC, VERSION, len(identity.key), XXH3, size, identity.namespace, identity.epoch)
    ending = _TAG.pack(_TAG_MAGIC, tag.tenant, tag.erased_at.to_bytes(TIME_BYTES, "big")) if tag else b""
    checked = (fields + identity.key).ljust(_CHECKED_BYTES - len(ending), b"\0") + ending
    return checked + _checksum(XXH3, checked, payload)[0]


def parse(header: bytes) -> Header:
    """Nothing in the result is to be trusted until `verify` has passed."""
    if len(header) != HEADER_BYTES:
        raise Damaged(f"its header has {len(header)} bytes of {HEADER_BYTES}")
    magic, version, key_bytes, checksum, payload_bytes, namespace, epoch = _FIELDS.unpack_from(header)
    if magic != _MAGIC:
        raise Damaged("it is not an entry")
    if version != VERSION:
        raise Damaged(f"it claims format version {version}")
    if checksum not in (BLAKE3, XXH3):
        raise Damaged(f"it claims a checksum of kind {checksum}")
    if _FIELDS.size + key_bytes > _CHECKED_BYTES:
        raise Damaged("its key overruns its header")
    tag_magic, tenant, erased_at = _TAG.unpack_from(header, _TAG_OFFSET)
    tag = Tag(tenant, int.from_bytes(erased_at, "big")) if tag_magic == _TAG_MAGIC else None
    identity = StorageKey(namespace, epoch, header[_FIELDS.size : _FIELDS.size + key_bytes])
    return Header(identity, payload_bytes, checksum, tag)


def parse_if_whole(header: bytes) -> Header | None:
    try:
        return parse(header)
    except Damaged:
        return None


def verify(name: str, header: bytes, payload: Iterable[memoryview | bytes]) -> StorageKey:
    """Check an entry that was found under `name`. `payload` is read once, in order."""
    identity, payload_bytes, kind, _ = parse(header)
    if identity.name != name:
        raise Damaged("it holds another block than its name says")
    digest, size = _checksum(kind, header[:_CHECKED_BYTES], payload)
    if size != payload_bytes:
        raise Damaged(f"its payload has {size} bytes of {payload_bytes}")
    if digest != header[_CHECKED_BYTES:]:
        raise Damaged("its checksum does not match")
    return identity


def verify_is(identity: StorageKey, header: bytes, payload: Iterable[memoryview | bytes]) -> None:
    if verify(identity.name, header, payload) != identity:
        raise Damaged("it holds another block")


def _checksum(kind: int, checked: bytes, payload: Iterable[memoryview | bytes]) -> tuple[bytes, int]:
    """The checksum's field, and the payload's length."""
    digest, size = xxh3_128(checked) if kind == XXH3 else blake3(checked), 0
    for part in payload:
        digest.update(part)
        size += len(part)
    return digest.digest().ljust(_CHECKSUM_BYTES, b"\0"), size
