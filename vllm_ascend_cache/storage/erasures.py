"""When each tenant was last erased. Every disk and store has this record, and the latest time wins."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from blake3 import blake3

from vllm_ascend_cache.storage.tags import TENANT_BYTES, TIME_BYTES, Tag

_MAGIC = b"VACERAS1"
_DIGEST_BYTES = 16
_ROW_BYTES = TENANT_BYTES + TIME_BYTES
# The start of a stored record, which is enough to tell whether it has changed.
HEAD_BYTES = len(_MAGIC) + _DIGEST_BYTES


@dataclass(frozen=True, eq=False)
class Erasures:
    """Never changed, so any thread may read one."""

    # In milliseconds since 1970.
    times: Mapping[bytes, int] = field(default_factory=dict)
    # Of the stored record, if it is one.
    head: bytes = b""

    def tag_for(self, tenant: bytes) -> Tag:
        return Tag(tenant, self.times.get(tenant, 0))

    def covers(self, tag: Tag | None) -> bool:
        """Whether what has this tag has been erased."""
        return tag is not None and tag.erased_at < self.times.get(tag.tenant, 0)

    def merged_with(self, other: "Erasures") -> "Erasures":
        """Itself, if the other has no news."""
        news = {tenant: time for tenant, time in other.times.items() if time > self.times.get(tenant, 0)}
        return Erasures({**self.times, **news}) if news else self

    def encode(self) -> bytes:
        rows = b"".join(tenant + time.to_bytes(TIME_BYTES, "big") for tenant, time in sorted(self.times.items()))
        return _head_of(rows) + rows

    @classmethod
    def decode(cls, record: bytes) -> "Erasures":
        """A damaged record is an empty one. Running engines then write it again."""
        head, body = record[:HEAD_BYTES], record[HEAD_BYTES:]
        starts = range(0, len(body), _ROW_BYTES) if head == _head_of(body) else ()
        rows = (body[start : start + _ROW_BYTES] for start in starts)
        return cls({row[:TENANT_BYTES]: int.from_bytes(row[TENANT_BYTES:], "big") for row in rows}, head)


def _head_of(rows: bytes) -> bytes:
    return _MAGIC + blake3(rows).digest(_DIGEST_BYTES)
