"""What a tier below the host needs of its storage."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_ascend_cache.storage.format import Header, StorageKey
from vllm_ascend_cache.storage.records import Records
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


class StorageBackend(Records, ABC):
    """Any call may block or raise OSError, so none is made on the scheduler's thread. Calls may overlap.

    Other engines use the same storage at the same time. No message holds a secret.
    """

    @abstractmethod
    def maintain(self) -> Usage | None:
        """Make ready for writes, and repair what needs it. Returns the usage where that is cheap to know."""

    @abstractmethod
    def contains(self, identities: Sequence[StorageKey]) -> list[bool]: ...

    @abstractmethod
    def refresh(self, identities: Sequence[StorageKey]) -> list[bool]:
        """As `contains`, and the entries count as just used. Pass a prefix head first."""

    @abstractmethod
    def prioritize(self, identities: Sequence[StorageKey], priority: int, ttl: float) -> None:
        """Where the storage lets us decide what is evicted. Pass a prefix head first."""

    @abstractmethod
    def read_into(self, identity: StorageKey, payload: Sequence[memoryview]) -> bool:
        """False if it is absent. A damaged entry is removed, and raises `Damaged`. Only True leaves usable bytes."""

    @abstractmethod
    def write(self, identity: StorageKey, payload: Sequence[memoryview], tag: Tag | None = None) -> object:
        """No reader sees part of an entry."""

    @abstractmethod
    def close(self) -> None: ...

    # These cover every namespace.

    @abstractmethod
    def scan(self, with_times: bool = False) -> Iterator[list[Entry]]:
        """In batches, between which entries may be removed."""

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def verify(self) -> Iterator[tuple[str, str | None]]:
        """Each entry's name, and what is wrong with it. Damaged ones are removed."""

    @abstractmethod
    def clear(self) -> Usage:
        """Removes every entry, and tells no engine. Returns what it removed."""
