"""Records requests as a Mooncake-format trace that `vllm-ascend-cache replay` reads."""

import contextlib
import errno
import hashlib
import logging
import os
import stat
import time
from collections.abc import Sequence

import msgspec

# Only loggers under "vllm" get vLLM's handlers.
logger = logging.getLogger("vllm.ascend_cache.trace")

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class TraceRecorder:
    """Appends one line for each request to an owner-only file, until the file would exceed `max_bytes`.

    A line holds two times, two lengths, the block size and one id for each block. Ids are
    digests under a secret, without which nobody can test a guessed prompt against the file.
    Recorders that are given the same secret agree on ids. By default it dies with this object.
    """

    def __init__(
        self, path: str | os.PathLike[str], block_size: int, max_bytes: int, secret: str | None = None
    ) -> None:
        """Raises ValueError, naming the cause, for a path that cannot be used. A full disk does not raise."""
        if block_size < 1:
            raise ValueError(f"A block holds at least one token, not {block_size}.")
        self._path = os.fspath(path)
        self._block_size = block_size
        self._max_bytes = max_bytes
        key = hashlib.blake2s(os.fsencode(secret), person=b"traceids").digest() if secret else os.urandom(32)
        self._digest = hashlib.blake2s(key=key, digest_size=7)
        self._start = time.monotonic()
        self._fd: int | None = None
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
            self._take_over(self._fd)
        except OSError as error:
            if error.errno in _DISK_FULL:
                self._stop(str(error.strerror))
                return
            self.close()
            cause = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror or error
            raise ValueError(f"Cannot record a trace in {self._path}: {cause}.") from None

    def write(
        self, block_hashes: Sequence[bytes], input_length: int, output_length: int, arrival: float | None = None
    ) -> None:
        """Record one request. Never raises: at the size limit or on an I/O error, logs one warning and stops.

        `block_hashes` has one prefix hash for each full block; those past the prompt are ignored.
        A block that has none gets a random id.
        `arrival` is a `time.monotonic()` reading, by default now. Replay follows the order of the calls.
        """
        if self._fd is None:
            return
        hashes = list(block_hashes[: input_length // self._block_size])
        # The format has an id for a last, partial block too.
        hashes += [os.urandom(8) for _ in range(len(hashes), -(-input_length // self._block_size))]
        now = time.monotonic()
        arrival = now if arrival is None else arrival
        record = {
            "block_size": self._block_size,
            "timestamp": max(0, round(1000 * (arrival - self._start))),
            "unix_time_ms": round(1000 * (time.time() - (now - arrival))),
            "input_length": input_length,
            "output_length": output_length,
            "hash_ids": [self._id(block_hash) for block_hash in hashes],
        }
        line = msgspec.json.encode(record) + b"\n"
        try:
            size = os.fstat(self._fd).st_size
            if size + len(line) > self._max_bytes:
                self._stop(f"it has reached its limit of {self._max_bytes:,} bytes")
            elif os.write(self._fd, line) < len(line):
                os.ftruncate(self._fd, size)
                self._stop("the disk is full")
        except OSError as error:
            self._stop(str(error.strerror))

    def close(self) -> None:
        """Nothing is buffered, so an engine that never calls this loses nothing."""
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _take_over(self, fd: int) -> None:
        """Continue only a file that an earlier writer began, so that a mistyped path damages nothing."""
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        opening = b'{"block_size":%d,' % self._block_size
        if status.st_size and os.pread(fd, len(opening), 0) != opening:
            raise OSError(f"it exists, and is not a recorded trace of {self._block_size}-token blocks")
        if status.st_size and os.pread(fd, 1, status.st_size - 1) != b"\n":
            # A crash cut the last line short.
            with open(fd, "rb", closefd=False) as file:
                os.ftruncate(fd, sum(len(line) for line in file if line.endswith(b"\n")))
        os.fchmod(fd, 0o600)

    def _id(self, block_hash: bytes) -> int:
        digest = self._digest.copy()
        digest.update(block_hash)
        # 53 bits survive tools that read JSON numbers as doubles.
        return int.from_bytes(digest.digest(), "little") >> 3

    def _stop(self, cause: str) -> None:
        logger.warning("Stopped recording the trace in %s: %s.", self._path, cause)
        self.close()
