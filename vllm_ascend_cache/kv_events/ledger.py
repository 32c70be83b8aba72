"""Keeps what has been announced, so that every event is news and everything can be announced again."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from vllm_ascend_cache.common.disposal import dispose
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import UNSALTED, Tag

# vLLM's names for the device, the host, and a disk or a store.
GPU, CPU, STORAGE = "GPU", "CPU", "STORAGE"
# A longer run is cut, so that no event outgrows a message.
MAX_TOKENS_PER_RUN = 1 << 16
# For a disk or a store. Their ids take 64 MiB.
_MAX_STORED_TOKENS = 1 << 24

# A block's hash, then the number of its group of layers in four bytes.
Key = bytes


class Label(NamedTuple):
    """What a `BlockStored` event says of one block. Every medium that holds the block shares it."""

    position: int
    # The key of the block before it.
    parent: Key | None
    token_ids: "array[int]"
    # The event's other fields: those that all blocks of a request share, and those that list a value for each.
    request_fields: Mapping[str, object]
    block_fields: Mapping[str, object]
    # Whose tokens they are. Only an engine with tiers tells tenants apart.
    tag: Tag = UNSALTED


class Run(NamedTuple):
    """One event: a chain of blocks that were stored or, with no labels, blocks of one group that were removed."""

    medium: str
    keys: list[Key]
    labels: list[Label]


_Change = tuple[str, Key, Label | None]


class Medium:
    """A block is announced with its first copy here, and removed with its last."""

    def __init__(self, name: str, changes: list[_Change]) -> None:
        self.name = name
        self.labels: dict[Key, Label] = {}
        self._more_copies: Counter[Key] = Counter()
        self._changes = changes

    def add(self, key: Key, label: Label) -> None:
        if key in self.labels:
            self._more_copies[key] += 1
        else:
            self.labels[key] = label
            self._changes.append((self.name, key, label))

    def remove(self, key: Key) -> None:
        """Does nothing for a block that was never added."""
        if key in self._more_copies:
            self._more_copies[key] -= 1
            if not self._more_copies[key]:
                del self._more_copies[key]
        elif self.labels.pop(key, None):
            self._changes.append((self.name, key, None))

    def repeat(self, keys: Iterable[Key]) -> None:
        self._changes += ((self.name, key, self.labels[key]) for key in keys if key in self.labels)

    def forget(self, key: Key) -> None:
        self.labels.pop(key, None)
        self._more_copies.pop(key, None)

    def forget_all(self) -> None:
        dispose(self.labels)
        self.labels = {}
        self._more_copies.clear()


class StorageClaims:
    """The blocks that one disk or store is believed to hold. Other engines change it unseen."""

    def __init__(self, medium: Medium) -> None:
        self._medium = medium
        self._keys: OrderedDict[Key, None] = OrderedDict()

    def add(self, key: Key, label: Label) -> None:
        if key in self._keys:
            self._keys.move_to_end(key)
            return
        self._keys[key] = None
        self._medium.add(key, label)
        if len(self._keys) * len(label.token_ids) > _MAX_STORED_TOKENS:
            self._medium.remove(self._keys.popitem(last=False)[0])

    def remove(self, keys: Iterable[Key]) -> None:
        for key in filter(self._keys.__contains__, keys):
            del self._keys[key]
            self._medium.remove(key)

    def forget_all(self) -> None:
        """Along with its medium."""
        dispose(self._keys)
        self._keys = OrderedDict()

    def erase(self, erasures: Erasures) -> Iterator[None]:
        """Yields after each block."""
        for key in list(self._keys):
            label = self._medium.labels.get(key)
            if label is None or erasures.covers(label.tag):
                self.remove([key])
            yield


class Ledger:
    """Only the scheduler's thread may use it."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []
        self.device, self.host, self.storage = (Medium(name, self._changes) for name in (GPU, CPU, STORAGE))
        self._media = {medium.name: medium for medium in (self.device, self.host, self.storage)}
        # Pairs of a medium and a key that are held, and that consumers have not been told again.
        self.withheld: set[tuple[str, Key]] = set()
        # Set it to have the next `take` give all that is held, for consumers that are told to forget everything.
        self.must_start_over = False

    def forget(self, *media: Medium) -> None:
        """These have been emptied. That costs one event, however many blocks they held."""
        for medium in media:
            medium.forget_all()
        self.must_start_over = True

    def take(self, erasures: Erasures | None = None, is_current: bool = True) -> list[Run]:
        """What has changed since the last call, in order. No erased block is announced, even if it is still held.

        While `erasures` may be out of date, no salted block is announced a second time.
        """
        changes = self._changes
        if self.must_start_over:
            self.must_start_over = False
            changes.clear()
            held = [(name, key, label) for name, medium in self._media.items() for key, label in medium.labels.items()]
            self.withheld = set() if is_current else {(name, key) for name, key, label in held if label.tag.is_salted}
            changes += _parents_first([one for one in held if one[:2] not in self.withheld] if self.withheld else held)
        elif self.withheld:
            changes[:] = self._with_withheld(changes, is_current)
        runs = _runs(self._without_erased(changes, erasures) if erasures and erasures.erases_anything else changes)
        changes.clear()
        return runs

    def _with_withheld(self, changes: Iterable[_Change], is_current: bool) -> list[_Change]:
        told: list[_Change] = []
        for medium, key, label in changes:
            if (medium, key) not in self.withheld:
                told.append((medium, key, label))
            elif label is None:
                self.withheld.remove((medium, key))
        if not is_current:
            return told
        withheld, self.withheld = self.withheld, set()
        return [*_parents_first((name, key, self._media[name].labels[key]) for name, key in sorted(withheld)), *told]

    def _without_erased(self, changes: Iterable[_Change], erasures: Erasures) -> Iterator[_Change]:
        unannounced = set()
        for medium, key, label in changes:
            if label and erasures.covers(label.tag):
                unannounced.add((medium, key))
                self._media[medium].forget(key)
            elif (medium, key) not in unannounced:
                yield medium, key, label


def _parents_first(held: Iterable[tuple[str, Key, Label]]) -> list[tuple[str, Key, Label]]:
    """A router ignores a block whose parent it has not heard of, in whichever medium."""
    return sorted(held, key=lambda change: change[2].position)


def _runs(changes: Iterable[_Change]) -> list[Run]:
    runs: list[Run] = []
    run = Run("", [], [])
    for medium, key, label in changes:
        if label is None:
            goes_on = medium == run.medium and not run.labels and key[-4:] == run.keys[-1][-4:]
        else:
            goes_on = (
                medium == run.medium
                and bool(run.labels)
                and label.parent == run.keys[-1]
                and label.request_fields == run.labels[-1].request_fields
                and len(run.keys) * len(label.token_ids) < MAX_TOKENS_PER_RUN
            )
        if not goes_on:
            runs.append(run := Run(medium, [], []))
        run.keys.append(key)
        if label:
            run.labels.append(label)
    return runs
