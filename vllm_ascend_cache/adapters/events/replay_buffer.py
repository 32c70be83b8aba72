"""The past messages that vLLM's publisher keeps for its replay endpoint, without the tokens that were erased since."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import msgspec

from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.known_erasures import KnownErasures
from vllm_ascend_cache.storage.tags import Tag


class Origin(NamedTuple):
    """Of one message."""

    namespace: bytes
    reset_time: int
    # For each event: whose tokens it holds, or None if it holds none.
    tags: Sequence[Tag | None]


class ReplayBuffer:
    """The scheduler's thread calls `expect` before it publishes a message. The rest is for the publisher's thread."""

    def __init__(self, num_messages: int, known: KnownErasures) -> None:
        self._known = known
        self._messages: deque[tuple[int, bytes, Origin]] = deque(maxlen=num_messages)
        self._expected: dict[int, Origin] = {}
        self._num_expected = 0
        self._followed: Erasures | None = None

    def expect(self, origin: Origin) -> None:
        self._expected[self._num_expected] = origin
        self._num_expected += 1

    def append(self, message: tuple[int, bytes]) -> None:
        number, payload = message
        self._follow_erasures()
        self._messages.append(self._without_erased(number, payload, self._expected.pop(number)))

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        is_current = self._known.is_current
        self._follow_erasures()
        for message in self._messages:
            yield (message if is_current else _without(attrgetter("is_salted"), *message))[:2]

    def _follow_erasures(self) -> None:
        if (latest := self._known.latest) is not self._followed:
            self._messages = deque((self._without_erased(*one) for one in self._messages), self._messages.maxlen)
            self._followed = latest

    def _without_erased(self, number: int, payload: bytes, origin: Origin) -> tuple[int, bytes, Origin]:
        was_reset = self._known.reset_time(origin.namespace) > origin.reset_time
        return _without((lambda tag: True) if was_reset else self._known.latest.covers, number, payload, origin)


def _without(
    is_dropped: Callable[[Tag], bool], number: int, payload: bytes, origin: Origin
) -> tuple[int, bytes, Origin]:
    """A message keeps its number even if nothing is left of it, so that a consumer sees no gap."""
    kept = [index for index, tag in enumerate(origin.tags) if not (tag and is_dropped(tag))]
    if len(kept) == len(origin.tags):
        return number, payload, origin
    time, events, *rest = msgspec.msgpack.decode(payload)
    payload = msgspec.msgpack.encode([time, [events[index] for index in kept], *rest])
    return number, payload, origin._replace(tags=[origin.tags[index] for index in kept])
