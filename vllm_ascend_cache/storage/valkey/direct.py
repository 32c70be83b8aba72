"""Receives a hash's fields straight into the host tier.

The client's parser copies each byte three times while it holds the GIL, which the scheduler's thread needs too. This
understands one reply alone, the expected one. Whatever else a server may say is left to the client.
"""

from collections.abc import Generator, Sequence
from io import BufferedReader

from valkey import Valkey, exceptions


class Unexpected(Exception):
    """The reply was not these fields at these lengths."""


def receive(client: Valkey, key: str, batches: Sequence[dict[str, memoryview]]) -> Generator[memoryview, None, None]:
    """One command for each batch. Yields each field's buffer once it is full. Close it if you stop early."""
    connection = client.connection_pool.get_connection("HMGET")
    try:
        with connection._sock.makefile("rb") as stream:
            connection.send_command("HLEN", key)
            _expect(stream, b":%d\r\n" % sum(map(len, batches)))
            for batch in batches:
                connection.send_command("HMGET", key, *batch)
                _expect(stream, b"*%d\r\n" % len(batch))
                for buffer in batch.values():
                    _expect(stream, b"$%d\r\n" % len(buffer))
                    stream.readinto(buffer)
                    _expect(stream, b"\r\n")
                yield from batch.values()
    except BaseException as error:
        connection.disconnect()
        if isinstance(error, OSError):
            raise exceptions.ConnectionError(f"reading a block failed: {error}") from None
        raise
    finally:
        client.connection_pool.release(connection)


def _expect(stream: BufferedReader, line: bytes) -> None:
    if stream.readline(len(line)) != line:
        raise Unexpected
