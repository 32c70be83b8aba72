"""Reads JSON Lines, plain or gzip, within limits. Traces and request logs are both in this form."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

MAX_LINE_LENGTH = 8 << 20
MAX_TEXT_LENGTH = 2 << 30
MAX_LINES = 5_000_000

# A line's number, and its object.
Line = tuple[int, dict[str, Any]]
_T = TypeVar("_T")


class TraceError(ValueError):
    """The file cannot be used. The message names the cause, and the line where there is one."""

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(message)
        # Which of several files, if the caller cannot tell.
        self.source = source


def read_lines(file: io.BufferedReader) -> Iterator[Line]:
    """Raises TraceError."""
    for number, line in _lines(file):
        yield number, convert(number, _parse(number, line), dict)


def convert(number: int, value: object, kind: type[_T]) -> _T:
    """Check a value from that line against a type. Raises TraceError."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise TraceError(f"line {number}: {str(error).replace('`$.', '`')}") from None
    except UnicodeError:
        raise TraceError(f"line {number}: a string holds half of a surrogate pair") from None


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
                    " use a part of the file"
                )
            # Files that were joined with `cat` keep each one's byte order mark.
            if line := line.lstrip("\ufeff").rstrip():
                yield number, line
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"line {number + 1}: the gzip data is damaged or cut short ({error})") from None


def _parse(number: int, line: str) -> object:
    if line.lstrip().startswith("[") or line.lstrip() == "{":
        raise TraceError(f"line {number}: expected one JSON object on each line; `jq -c '.[]'` converts a JSON array")
    if line.lstrip().startswith(("#", "//", "```")):
        raise TraceError(f"line {number}: JSON Lines has no comments or code fences; remove this line")
    if line.startswith("version https://git-lfs"):
        raise TraceError(f"line {number}: this is a Git LFS pointer, not the trace; run `git lfs pull`")
    try:
        return json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        cause = "the line is cut short" if error.pos == len(line) else f"{error.msg} (column {error.colno})"
        raise TraceError(f"line {number}: not valid JSON: {cause}") from None
    except (RecursionError, ValueError):
        raise TraceError(f"line {number}: a value is nested too deeply or has too many digits") from None
