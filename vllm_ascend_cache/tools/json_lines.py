"""Reads JSON Lines or a JSON array, plain or gzip, within limits. Traces and request logs are both in this form."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

MAX_LINE_LENGTH = 8 << 20
MAX_TEXT_LENGTH = 2 << 30
MAX_LINES = 5_000_000
# An array is read whole.
MAX_ARRAY_LENGTH = 512 << 20

# A line's number, and its object.
Line = tuple[int, dict[str, object]]
_T = TypeVar("_T")
# What "surrogateescape" makes of a byte that is not UTF-8.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"[\s\ufeff]*")


class TraceError(ValueError):
    """The file cannot be used. The message names the cause, and the line where there is one."""

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(message)
        # Which of several files, if the caller cannot tell.
        self.source = source


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


@contextmanager
def open_input(path: str) -> Iterator[io.BufferedReader]:
    """Raises OSError or TraceError."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        if file.isatty():
            raise TraceError("it is a terminal; pipe the requests in, or name a file")
        yield file


def read_lines(file: io.BufferedReader) -> Iterator[Line]:
    """Raises TraceError."""
    text_length = 0
    # A stray byte in a field that we ignore is harmless. In one that we read, it fails to parse.
    for number, line in _lines(file, MAX_LINE_LENGTH, "replace"):
        text_length += len(line)
        if number > MAX_LINES or text_length > MAX_TEXT_LENGTH:
            raise TraceError(
                f"line {number}: over the limit of {MAX_LINES:,} lines or {MAX_TEXT_LENGTH >> 30} GiB;"
                " use a part of the file"
            )
        if (fields := _parse(number, line, MAX_LINE_LENGTH)) is not None:
            yield number, fields


def read_past_errors(file: io.BufferedReader, max_length: int) -> Iterator[tuple[int, dict[str, object] | TraceError]]:
    """For a caller that keeps no line, so the file can have any size. A bad line gives its error for an object.

    Raises TraceError only if the rest of the file cannot be read.
    """
    for number, line in _lines(file, max_length, "surrogateescape"):
        try:
            if (fields := _parse(number, line, max_length)) is not None:
                yield number, fields
        except TraceError as error:
            yield number, error


def convert(number: int, value: object, kind: type[_T]) -> _T:
    """Check a value from that line against a type. Raises TraceError."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise TraceError(f"line {number}: {str(error).replace('`$.', '`')}") from None
    except UnicodeError:
        raise TraceError(f"line {number}: a string holds half of a surrogate pair") from None


def _lines(file: io.BufferedReader, max_length: int, errors: str) -> Iterator[tuple[int, str]]:
    """Every line, or every item of an array, with its number.

    A line that is too long is cut after `max_length + 1` characters. `errors` is for a stray byte in UTF-8.
    """
    number, is_blank = 0, True
    try:
        binary = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(b"\x1f") else file
        encoding = json.detect_encoding(binary.peek(4)[:4])
        text = io.TextIOWrapper(binary, encoding, errors if encoding.startswith("utf-8") else "replace")
        while line := text.readline(max_length + 1):
            if is_blank and line.lstrip("\ufeff").lstrip().startswith("["):
                yield from enumerate(_items(line + text.read(MAX_ARRAY_LENGTH)), 1)
                return
            is_blank = is_blank and not line.lstrip("\ufeff").strip()
            yield number + 1, line
            while line and not line.endswith("\n"):
                line = text.readline(max_length)
            number += 1
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"line {number + 1}: the gzip data is damaged or cut short ({error})") from None


def _items(text: str) -> Iterator[str]:
    if len(text) > MAX_ARRAY_LENGTH:
        raise TraceError(
            f"a JSON array is over the limit of {MAX_ARRAY_LENGTH >> 20} MiB; `jq -c '.[]'` makes lines of it"
        )

    def after_space(position: int) -> int:
        return position + len(_SPACE.match(text, position)[0])  # type: ignore[index]

    decoder, position = json.JSONDecoder(strict=False), after_space(after_space(0) + 1)
    try:
        while not text.startswith("]", position):
            end = decoder.raw_decode(text, position)[1]
            yield text[position:end]
            position = after_space(end)
            if not text.startswith((",", "]"), position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position = after_space(position + text.startswith(",", position))
        if after_space(position + 1) < len(text):
            raise json.JSONDecodeError("There is more after its end", text, after_space(position + 1))
    except json.JSONDecodeError as error:
        raise TraceError(f"line {error.lineno}: not a valid JSON array: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError):
        raise TraceError("a value of the JSON array is nested too deeply or has too many digits") from None


def _parse(number: int, line: str, max_length: int) -> dict[str, object] | None:
    """None for a blank line."""
    if len(line) > max_length:
        raise TraceError(f"line {number}: over the limit of {max_length >> 20} MiB for one request")
    # Files that were joined with `cat` keep each one's byte order mark.
    if not (line := line.lstrip("\ufeff").rstrip()):
        return None
    if not line.isascii() and _STRAY_BYTE.search(line):
        raise TraceError(f"line {number}: it is not UTF-8; save the file as UTF-8")
    if line.lstrip().startswith("[") or line.lstrip() == "{":
        raise TraceError(f"line {number}: expected one JSON object on each line, or one JSON array as the whole file")
    if line.lstrip().startswith(("#", "//", "```")):
        raise TraceError(f"line {number}: JSON Lines has no comments or code fences; remove this line")
    if line.startswith("version https://git-lfs"):
        raise TraceError(f"line {number}: this is a Git LFS pointer, not the trace; run `git lfs pull`")
    try:
        value = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        cause = "the line is cut short" if error.pos == len(line) else f"{error.msg} (column {error.colno})"
        raise TraceError(f"line {number}: not valid JSON: {cause}") from None
    except (RecursionError, ValueError):
        raise TraceError(f"line {number}: a value is nested too deeply or has too many digits") from None
    return convert(number, value, dict)
