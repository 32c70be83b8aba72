"""When each tenant and each model was last erased. Every disk and store has this record, and the latest time wins."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from blake3 import blake3

from vllm_ascend_cache.storage.tags import NO_SALT, TENANT_BYTES, TIME_BYTES, Tag

_MAGIC = b"VACERAS1"
_DIGEST_BYTES = 16
_ROW_BYTES = TENANT_BYTES + TIME_BYTES
# The start of a stored record, which is enough to tell whether it has changed.
HEAD_BYTES = len(_MAGIC) + _DIGEST_BYTES

# A row is a tenant's, or one of these. Engines that do not know them keep them and pass them on.
EVERY_SALT = b"VAC:every-salt\0\0"
# Of every engine that has a store, including the models that the store has forgotten.
EVERY_MODEL = b"VAC:every-model\0"
_MODEL = b"VACN"
# A mark erases nothing. A store that lacks a mark which it once had has lost its record.
_MARK = b"VAC:mark"


def row_of_model(namespace: bytes) -> bytes:
    return (_MODEL + namespace)[:TENANT_BYTES]


def row_of_new_mark() -> bytes:
    return _MARK + secrets.token_bytes(TENANT_BYTES - len(_MARK))


@dataclass(frozen=True, eq=False)
class Erasures:
    """Never changed, so any thread may read one."""

    # By row, in milliseconds since 1970.
    times: Mapping[bytes, int] = field(default_factory=dict)
    # Of the stored record, if it is one.
    head: bytes = b""
    is_damaged: bool = False

    @cached_property
    def marks(self) -> frozenset[bytes]:
        return frozenset(row for row in self.times if row.startswith(_MARK))

    @property
    def erases_anything(self) -> bool:
        return len(self.times) > len(self.marks)

    def tag_for(self, tenant: bytes) -> Tag:
        return Tag(tenant, self._erased_at(tenant))

    def covers(self, tag: Tag | None) -> bool:
        """Whether what has this tag has been erased."""
        return tag is not None and tag.erased_at < self._erased_at(tag.tenant)

    def reset_time(self, namespace: bytes) -> int:
        """Of the last erasure or external reset of this model. 0 for none."""
        return self.times.get(row_of_model(namespace), 0)

    def time_after(self, unix_time: float) -> int:
        """For a new erasure. It is later than all in this record, whose hosts' clocks may be ahead."""
        latest = max((time for row, time in self.times.items() if row not in self.marks), default=0)
        return max(round(unix_time * 1000), latest + 1)

    def beyond(self, other: "Erasures") -> "Erasures":
        """The rows that would be news to the other."""
        return Erasures({row: time for row, time in self.times.items() if time > other.times.get(row, 0)})

    def merged_with(self, other: "Erasures") -> "Erasures":
        """Itself, if the other has no news."""
        news = other.beyond(self).times
        return Erasures({**self.times, **news}) if news else self

    def encode(self) -> bytes:
        rows = b"".join(row + time.to_bytes(TIME_BYTES, "big") for row, time in sorted(self.times.items()))
        return _head_of(rows) + rows

    @classmethod
    def decode(cls, record: bytes) -> "Erasures":
        head, body = record[:HEAD_BYTES], record[HEAD_BYTES:]
        if head != _head_of(body):
            return cls({}, head, is_damaged=bool(record))
        rows = (body[start : start + _ROW_BYTES] for start in range(0, len(body), _ROW_BYTES))
        return cls({row[:TENANT_BYTES]: int.from_bytes(row[TENANT_BYTES:], "big") for row in rows}, head)

    def _erased_at(self, tenant: bytes) -> int:
        return 0 if tenant == NO_SALT else max(self.times.get(tenant, 0), self.times.get(EVERY_SALT, 0))


def _head_of(rows: bytes) -> bytes:
    return _MAGIC + blake3(rows).digest(_DIGEST_BYTES)
