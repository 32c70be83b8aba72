"""Reads a Mooncake-format trace: JSON Lines with `input_length` and `hash_ids`."""

import gzip
import io
import itertools
import json
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec

MAX_LINE_LENGTH = 8 << 20
MAX_TEXT_LENGTH = 2 << 30
MAX_LINES = 5_000_000
MAX_IDS = 50_000_000

_MOONCAKE_BLOCK_SIZE = 512
_USUAL_BLOCK_SIZES = [1 << power for power in range(14)]


class TraceError(ValueError):
    """The trace cannot be replayed. The message names the cause, and the line where there is one."""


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
    line_number: int
    input_length: int
    keys: array

    def fits(self, block_size: int) -> bool:
        """A last, partial block may have an id or not."""
        return self.input_length // block_size <= len(self.keys) <= -(-self.input_length // block_size)


def read_trace(file: io.BufferedReader, block_size: int | None = None) -> Trace:
    """Read all requests, in the file's order. Raises TraceError.

    Without `block_size`, it is the one that the lines state, or else the one that their lengths imply.
    """
    requests = []
    num_ids = 0
    for number, line in _lines(file):
        record = _parse(number, line)
        if record.block_size is not None:
            if block_size not in (None, record.block_size):
                raise TraceError(f"line {number}: it has blocks of {record.block_size} tokens, not of {block_size}")
            block_size = record.block_size
        num_ids += len(record.hash_ids)
        if num_ids > MAX_IDS:
            raise TraceError(f"line {number}: over the limit of {MAX_IDS:,} block ids; replay a part of the trace")
        # Some traces give each block's own contents an id, so that equal ids do not mean an equal prefix.
        chain = itertools.accumulate(map(str, record.hash_ids), lambda *link: hash(link), initial=0)
        requests.append(_Request(number, record.input_length, array("q", chain)[1:]))
    if not requests:
        raise TraceError("it holds no requests")

    block_size = _settle_block_size(requests, block_size)
    for request in requests:
        del request.keys[request.input_length // block_size :]
    lengths = [request.input_length for request in requests]
    return Trace(block_size, [request.keys for request in requests], sum(lengths), lengths)


def _lines(file: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    number = text_length = 0
    try:
        binary = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(b"\x1f") else file
        # A stray byte in a field that we ignore is harmless. In one that we read, it fails to parse.
        text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]), errors="replace")
        while line := text.readline(MAX_LINE_LENGTH + 1):
            number += 1
            text_length += len(line)
            if len(line) > MAX_LINE_LENGTH:
                raise TraceError(f"line {number}: over the limit of {MAX_LINE_LENGTH >> 20} MiB for one request")
            if number > MAX_LINES or text_length > MAX_TEXT_LENGTH:
                raise TraceError(
                    f"line {number}: over the limit of {MAX_LINES:,} lines or {MAX_TEXT_LENGTH >> 30} GiB;"
                    " replay a part of the trace"
                )
            # Files that were joined with `cat` keep each one's byte order mark.
            if line := line.lstrip("\ufeff").rstrip():
                yield number, line
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"line {number + 1}: the gzip data is damaged or cut short ({error})") from None


def _parse(number: int, line: str) -> _Record:
    if line.lstrip().startswith("[") or line.lstrip() == "{":
        raise TraceError(f"line {number}: expected one JSON object on each line; `jq -c '.[]'` converts a JSON array")
    if line.lstrip().startswith(("#", "//", "```")):
        raise TraceError(f"line {number}: JSON Lines has no comments or code fences; remove this line")
    if line.startswith("version https://git-lfs"):
        raise TraceError(f"line {number}: this is a Git LFS pointer, not the trace; run `git lfs pull`")
    try:
        return msgspec.convert(json.loads(line, strict=False), _Record, strict=False)
    except json.JSONDecodeError as error:
        cause = "the line is cut short" if error.pos == len(line) else f"{error.msg} (column {error.colno})"
        raise TraceError(f"line {number}: not valid JSON: {cause}") from None
    except msgspec.ValidationError as error:
        raise TraceError(f"line {number}: {str(error).replace('`$.', '`')}") from None
    except (RecursionError, ValueError):
        raise TraceError(f"line {number}: a value is nested too deeply or has too many digits") from None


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
        f" blocks of {assumed} tokens, but hash_ids has {len(misfit.keys)}; {hint}"
    )
