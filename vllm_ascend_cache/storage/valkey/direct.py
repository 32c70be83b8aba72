"""Receives a hash's fields straight into the host tier.

The client's parser copies each byte three times while it holds the GIL, which the scheduler's thread needs too. This
understands one reply alone, the expected one. Whatever else a server may say is left to the client.
"""

from collections.abc import Generator, Sequence
from io import BufferedReader

from valkey import Valkey, exceptions

from vllm_ascend_cache.storage.valkey.fields import Cursor, names_by_command

_LONGEST_LINE = 16


class Unexpected(Exception):
    """The reply was not a whole entry."""


def receive(
    client: Valkey, key: str, header: memoryview, payload: Sequence[memoryview]
) -> Generator[memoryview, None, None]:
    """Yields the header, and then each piece of the payload, once it is filled. Close it if you stop early."""
    connection, cursor = client.connection_pool.get_connection("HMGET"), Cursor([header, *payload])
    try:
        with connection._sock.makefile("rb") as stream:
            connection.send_command("HLEN", key)
            for names in names_by_command(_number(stream, b":")):
                connection.send_command("HMGET", key, *names)
                _expect(_number(stream, b"*") == len(names))
                pieces = []
                for name in names:
                    size = _number(stream, b"$")
                    _expect(name != "header" or size == len(header))
                    for piece in cursor.take(size):
                        stream.readinto(piece)
                        pieces.append(piece)
                    _expect(stream.read(2) == b"\r\n")
                yield from pieces
            _expect(not cursor.num_left)
    except BaseException as error:
        connection.disconnect()
        if isinstance(error, OSError):
            raise exceptions.ConnectionError(f"reading a block failed: {error}") from None
        raise
    finally:
        client.connection_pool.release(connection)


def _number(stream: BufferedReader, mark: bytes) -> int:
    line = stream.readline(_LONGEST_LINE)
    _expect(line.startswith(mark) and line.endswith(b"\r\n") and line[1:-2].isdigit())
    return int(line[1:-2])


def _expect(is_so: bool) -> None:
    if not is_so:
        raise Unexpected
