"""What a tier below the host needs of its storage."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.format import Header, StorageKey
from vllm_ascend_cache.storage.tags import Tag


class Unreachable(OSError):
    """The whole storage is out of reach, not just one entry."""


class Usage(NamedTuple):
    num_entries: int
    num_bytes: int


class Entry(NamedTuple):
    name: str
    # Not checked against the checksum. None if it is no header.
    header: Header | None
    num_bytes: int
    # In seconds since 1970. None if it was not asked for, or the storage does not tell.
    last_used: float | None = None


class StorageBackend(Protocol):
    """Any call may block or raise OSError, so none is made on the scheduler's thread. Calls may overlap.

    Other engines use the same storage at the same time. No message holds a secret.
    """

    def maintain(self) -> Usage | None:
        """Make ready for writes, and repair what needs it. Returns the usage where that is cheap to know."""

    def epoch(self, namespace: bytes) -> bytes:
        """The namespace's present epoch. If it is lost, a new one is made, so older entries are never found again."""

    def find_epoch(self, namespace: bytes) -> bytes | None:
        """As `epoch`, but writes nothing."""

    def renew_epoch(self, namespace: bytes, reset_time: int = 0) -> None:
        """Put all the namespace's entries out of every engine's reach.

        Full storage does that too, but raises OSError because it cannot record `reset_time` for the other engines.
        """

    def erasures(self) -> Erasures:
        """The same object for as long as they have not changed."""

    def add_erasures(self, erasures: Erasures) -> None: ...

    def name_model(self, namespace: bytes, names: list[str]) -> None:
        """Repeat it at least once a minute."""

    def contains(self, identities: Sequence[StorageKey]) -> list[bool]: ...

    def refresh(self, identities: Sequence[StorageKey]) -> list[bool]:
        """As `contains`, and the entries count as just used. Pass a prefix head first."""

    def prioritize(self, identities: Sequence[StorageKey], priority: int, ttl: float) -> None:
        """Where the storage lets us decide what is evicted. Pass a prefix head first."""

    def read_into(self, identity: StorageKey, payload: Sequence[memoryview]) -> bool:
        """False if it is absent. A damaged entry is removed, and raises `Damaged`. Only True leaves usable bytes."""

    def write(self, identity: StorageKey, payload: Sequence[memoryview], tag: Tag | None = None) -> object:
        """No reader sees part of an entry."""

    def close(self) -> None: ...

    # These cover every namespace.

    def scan(self, with_times: bool = False) -> Iterator[list[Entry]]:
        """In batches, between which entries may be removed."""

    def remove(self, names: Sequence[str]) -> None: ...

    def models(self) -> dict[bytes, list[str]]:
        """Each namespace that engines use, with its model's names if one has recorded them."""

    def usage(self) -> Usage: ...

    def verify(self) -> Iterator[tuple[str, str | None]]:
        """Each entry's name, and what is wrong with it. Damaged ones are removed."""

    def clear(self) -> Usage:
        """Removes every entry, and tells no engine. Returns what it removed."""
