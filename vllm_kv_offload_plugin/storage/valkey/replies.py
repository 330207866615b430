"""Receives values straight into their buffers.

The client's own parser would copy each value twice, and hold the GIL meanwhile.
"""

from collections.abc import Sequence
from io import BufferedReader
from typing import Any

from ..tier import Record

REFUSED = -1
"""The server answered with an error, such as that the key has moved to another."""
_LONGEST_LINE = 1 << 16
_SKIP_BYTES = 1 << 20


def receive(
    pool: Any, commands: Sequence[tuple[Any, ...]], records: Sequence[Record]
) -> list[int | None]:
    """One round trip. Returns each reply's size, or None if there is no such key."""
    connection = pool.get_connection("GET")
    try:
        connection.send_packed_command(connection.pack_commands(commands))
        with connection._sock.makefile("rb") as stream:
            return [_receive_one(stream, record) for record in records]
    except BaseException:
        connection.disconnect()  # Or the rest of a reply would be taken for the next.
        raise
    finally:
        pool.release(connection)


def _receive_one(stream: BufferedReader, record: Record) -> int | None:
    line = stream.readline(_LONGEST_LINE)
    if line in (b"$-1\r\n", b"_\r\n"):
        return None
    if line.startswith(b"-") and line.endswith(b"\r\n"):
        return REFUSED
    if not (line.startswith(b"$") and line[1:-2].isdigit()):
        raise ConnectionError("the server's reply was cut off, or is no value")
    size = left = int(line[1:-2])
    for buffer in record.buffers:
        left -= stream.readinto(buffer[:left].data)
    left += len(b"\r\n")
    while left:
        if not (skipped := len(stream.read(min(left, _SKIP_BYTES)))):
            raise ConnectionError("the server's reply was cut off")
        left -= skipped
    return size
