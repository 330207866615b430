"""Receives values straight into their buffers.

The client's own parser would copy each value twice, and hold the GIL meanwhile.
"""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from typing import Any

from ..tier import Buffer, Record

REFUSED = -1
"""The server answered with an error, such as that the key has moved to another."""
_LONGEST_LINE = 1 << 16
_SKIP_BYTES = 1 << 20
_SMALLEST_WHOLE_BYTES = 256 << 10


def receive(
    pool: Any, commands: Sequence[tuple[Any, ...]], records: Sequence[Record]
) -> list[int | None]:
    """One round trip. Returns each reply's size, or None if there is no such key."""
    connection = pool.get_connection("GET")
    try:
        connection.send_packed_command(connection.pack_commands(commands))
        with connection._sock.makefile("rb") as stream:
            return [_receive_one(connection._sock, stream, record) for record in records]
    except BaseException:
        connection.disconnect()  # Or the rest of a reply would be taken for the next.
        raise
    finally:
        pool.release(connection)


def _receive_one(sock: socket.socket, stream: BufferedReader, record: Record) -> int | None:
    line = stream.readline(_LONGEST_LINE)
    if line in (b"$-1\r\n", b"_\r\n"):
        return None
    if line.startswith(b"-") and line.endswith(b"\r\n"):
        return REFUSED
    if not (line.startswith(b"$") and line[1:-2].isdigit()):
        raise ConnectionError("the server's reply was cut off, or is no value")
    size = left = int(line[1:-2])
    for buffer in record.buffers:
        left -= _fill(sock, stream, buffer[:left])
    left += len(b"\r\n")
    while left:
        if not (skipped := len(stream.read(min(left, _SKIP_BYTES)))):
            raise ConnectionError("the server's reply was cut off")
        left -= skipped
    return size


def _fill(sock: socket.socket, stream: BufferedReader, buffer: Buffer) -> int:
    """A large buffer takes one call, where the stream would take the GIL for each few packets."""
    if len(buffer) < _SMALLEST_WHOLE_BYTES or type(sock) is not socket.socket:  # TLS can't.
        return stream.readinto(buffer.data)
    filled = stream.readinto1(buffer.data)  # This empties the stream's own buffer.
    with _blocking(sock):
        while filled < len(buffer):
            if not (count := sock.recv_into(buffer[filled:].data, 0, socket.MSG_WAITALL)):
                break
            filled += count
    return filled


@contextmanager
def _blocking(sock: socket.socket) -> Iterator[None]:
    """The kernel keeps the timeout meanwhile, since Python's own defeats MSG_WAITALL."""
    timeout = sock.gettimeout()
    timeval = struct.pack("ll", *divmod(round((timeout or 0) * 1e6), 10**6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    sock.settimeout(None)
    try:
        yield
    finally:
        sock.settimeout(timeout)
