"""How an entry is cut into the fields of its hash. A reader takes any cut."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from vllm_ascend_cache.storage.format import Damaged

# Half of the least that `proto-max-bulk-len` can be set to.
_LARGEST_ALLOCATION = 512 << 10
# The server adds a few bytes to a value. One of a power of two would spill into the allocator's next size, 25% more.
_SERVERS_OWN_BYTES = 64
_NOT_WORTH_CUTTING = 1024
_FIELDS_PER_COMMAND = 8


class Cursor:
    """Hands out the bytes of a payload in order, wherever its lanes end."""

    def __init__(self, payload: Sequence[memoryview]) -> None:
        self._views, self._rest = iter(payload), memoryview(b"")
        self.num_left = sum(map(len, payload))

    def take(self, size: int) -> list[memoryview]:
        if size > self.num_left:
            raise Damaged("it is longer than a block")
        self.num_left -= size
        pieces = []
        while size:
            self._rest = self._rest or next(self._views)
            pieces.append(self._rest[:size])
            self._rest, size = self._rest[size:], size - len(pieces[-1])
        return pieces

    def finish(self) -> None:
        if self.num_left:
            raise Damaged("it is shorter than a block")


def names_by_command(num_fields: int) -> Iterator[list[str]]:
    for start in range(0, num_fields, _FIELDS_PER_COMMAND):
        yield [_name(index) for index in range(start, min(num_fields, start + _FIELDS_PER_COMMAND))]


def values_by_command(header: bytes, payload: Sequence[memoryview]) -> Iterator[dict[str, memoryview]]:
    fields = ((_name(index), value) for index, value in enumerate(_values(header, Cursor(payload))))
    while batch := dict(islice(fields, _FIELDS_PER_COMMAND)):
        yield batch


def _name(index: int) -> str:
    return str(index - 1) if index else "header"


def _values(header: bytes, cursor: Cursor) -> Iterator[memoryview]:
    yield memoryview(header)
    while left := cursor.num_left:
        allocation = min(_LARGEST_ALLOCATION, 1 << (left + _SERVERS_OWN_BYTES).bit_length() - 1)
        pieces = cursor.take(allocation - _SERVERS_OWN_BYTES if left > _NOT_WORTH_CUTTING else left)
        # Unlike `bytes.join`, this lets go of the GIL.
        yield pieces[0] if len(pieces) == 1 else np.concatenate([np.frombuffer(one, np.uint8) for one in pieces]).data
