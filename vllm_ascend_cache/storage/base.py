"""What a tier below the host needs of its storage."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from vllm_ascend_cache.storage.format import StorageKey


class Unreachable(OSError):
    """The whole store is out of reach, not just one entry."""


class Usage(NamedTuple):
    num_entries: int
    num_bytes: int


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

    def contains(self, identities: Sequence[StorageKey]) -> list[bool]: ...

    def refresh(self, identities: Sequence[StorageKey]) -> list[bool]:
        """As `contains`, and the entries count as just used. Pass a prefix head first."""

    def read_into(self, identity: StorageKey, payload: Sequence[memoryview]) -> bool:
        """False if it is absent. A damaged entry is removed, and raises `Damaged`. Only True leaves usable bytes."""

    def write(self, identity: StorageKey, payload: Sequence[memoryview]) -> object:
        """No reader sees part of an entry."""

    def close(self) -> None: ...

    # For the `store` command. These cover every namespace.

    def usage(self) -> Usage: ...

    def verify(self) -> Iterator[tuple[str, str | None]]:
        """Each entry's name, and what is wrong with it. Damaged ones are removed."""

    def clear(self) -> Usage:
        """Returns what it removed."""
