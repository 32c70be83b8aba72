"""Reads Mooncake-format traces: JSON Lines with `input_length` and `hash_ids`."""

import heapq
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import msgspec

from vllm_ascend_cache.tools.json_lines import Line, TraceError, convert

MAX_IDS = 50_000_000
# The fields by which several files can be merged, the best first.
CLOCKS = ("unix_time_ms", "timestamp")

_MOONCAKE_BLOCK_SIZE = 512
_USUAL_BLOCK_SIZES = [1 << power for power in range(14)]


class Trace(NamedTuple):
    block_size: int
    # Each request's full blocks. A key stands for the whole prefix up to its block.
    prompts: Sequence[Sequence[int]]
    num_input_tokens: int
    input_lengths: Sequence[int]


class _Record(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int | str]
    block_size: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _Request(NamedTuple):
    source: str
    line_number: int
    input_length: int
    keys: array
    # One for each of `CLOCKS`.
    times: tuple[float, ...]

    def fits(self, block_size: int) -> bool:
        """A last, partial block may have an id or not."""
        return self.input_length // block_size <= len(self.keys) <= -(-self.input_length // block_size)


class TraceReader:
    """Makes one trace of several files. Its methods raise TraceError."""

    def __init__(self, block_size: int | None = None) -> None:
        """Without `block_size`, it is the one that the lines state, or else the one that their lengths imply."""
        self._block_size = block_size
        self._files: list[list[_Request]] = []
        self._num_ids = 0

    def add(self, source: str, lines: Iterable[Line]) -> None:
        """`source` names the file in an error that only shows later."""
        requests = [self._request(source, line) for line in lines]
        if requests:
            self._files.append(requests)

    def clock(self) -> str | None:
        """The first of `CLOCKS` that every file has."""
        for index, name in enumerate(CLOCKS):
            if all(any(math.isfinite(request.times[index]) for request in file) for file in self._files):
                return name
        return None

    def are_files_unrelated(self) -> bool:
        """Whether there are several, and no two have a first block in common."""
        firsts = ({request.keys[0] for request in file if request.keys} for file in self._files)
        return len(self._files) > 1 and set(Counter(itertools.chain.from_iterable(firsts)).values()) == {1}

    def merged(self) -> Trace:
        """Each file keeps its order. The files are interleaved by `clock`, or follow each other if there is none."""
        if not self._files:
            raise TraceError("it holds no requests")
        if clock := self.clock():
            index = CLOCKS.index(clock)
            requests = list(heapq.merge(*self._files, key=lambda request: request.times[index]))
        else:
            requests = list(itertools.chain.from_iterable(self._files))
        block_size = _settle_block_size(requests, self._block_size)
        for request in requests:
            del request.keys[request.input_length // block_size :]
        lengths = [request.input_length for request in requests]
        return Trace(block_size, [request.keys for request in requests], sum(lengths), lengths)

    def _request(self, source: str, line: Line) -> _Request:
        number, fields = line
        record = convert(number, fields, _Record)
        if (size := record.block_size) is not None:
            if self._block_size not in (None, size):
                raise TraceError(f"line {number}: it has blocks of {size} tokens, not of {self._block_size}")
            self._block_size = size
        self._num_ids += len(record.hash_ids)
        if self._num_ids > MAX_IDS:
            raise TraceError(f"line {number}: over the limit of {MAX_IDS:,} block ids; replay a part of the trace")
        # Some traces give each block's own contents an id, so that equal ids do not mean an equal prefix.
        chain = itertools.accumulate(map(str, record.hash_ids), lambda *link: hash(link), initial=0)
        times = tuple(_time(fields.get(name)) for name in CLOCKS)
        return _Request(source, number, record.input_length, array("q", chain)[1:], times)


def _time(value: object) -> float:
    """A line with no number there comes right after the one before it."""
    try:
        time = msgspec.convert(value, float, strict=False)
    except ValueError:
        return -math.inf
    return time if math.isfinite(time) else -math.inf


def _settle_block_size(requests: list[_Request], stated: int | None) -> int:
    if stated is not None and all(request.fits(stated) for request in requests):
        return stated
    fitting = [size for size in _USUAL_BLOCK_SIZES if all(request.fits(size) for request in requests)]
    if _MOONCAKE_BLOCK_SIZE in fitting:
        fitting = [_MOONCAKE_BLOCK_SIZE]
    if stated is None and len(fitting) == 1:
        return fitting[0]
    if stated is None and fitting:
        raise TraceError(f"its blocks could hold {' or '.join(map(str, fitting))} tokens; say which with --block-size")

    # Blame the line that departs from the others.
    assumed = stated or max(
        [_MOONCAKE_BLOCK_SIZE, *_USUAL_BLOCK_SIZES], key=lambda size: sum(request.fits(size) for request in requests)
    )
    misfit = next(request for request in requests if not request.fits(assumed))
    hint = f"the trace fits --block-size {fitting[0]}" if fitting else "--block-size is the number of tokens for one id"
    raise TraceError(
        f"line {misfit.line_number}: input_length {misfit.input_length} takes {-(-misfit.input_length // assumed)}"
        f" blocks of {assumed} tokens, but hash_ids has {len(misfit.keys)}; {hint}",
        misfit.source,
    )
