"""Sends values straight from their buffers, and receives them straight into theirs.

The client would copy each value twice while it holds the GIL, and would allow a whole value only
as long as it allows silence. So for values we borrow its connection, and speak the protocol here.
"""

import socket
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from ..tier import Record

Command = tuple[str | bytes | int | Record, ...]
"""The name, the key, and the other arguments."""

REFUSED = -1
"""The server answered with an error, such as that the key has moved to another."""
_LONGEST_LINE = 1 << 16
_SKIP_BYTES = 1 << 20
_MOST_VECTORS = 1000  # The kernel takes 1,024 at once.
# The wait for a reply begins when the kernel has taken the last byte, so it must not take many.
_MOST_UNSENT_BYTES = 256 << 10


def exchange(pool: Any, commands: Sequence[Command], records: Sequence[Record]) -> list[int | None]:
    """One round trip. A reply that is a value goes into the record at its position.

    Returns each value's size, or None if the reply is no value.
    """
    connection = pool.get_connection("GET")
    try:
        # The one private name of the client that we use. pyproject.toml bounds its version.
        with _borrowed(connection._sock) as wire:
            wire.send(piece for command in commands for piece in _encode(command))
            return [wire.receive(record) for record in records]
    except BaseException:
        connection.disconnect()  # Or the rest of a reply would be taken for the next.
        raise
    finally:
        pool.release(connection)


def _encode(command: Command) -> Iterator[memoryview]:
    text = b"*%d\r\n" % len(command)
    for argument in command:
        if isinstance(argument, Record):
            yield memoryview(text + b"$%d\r\n" % argument.size)
            yield from (buffer.data for buffer in argument.buffers)
            text = b"\r\n"
        else:
            word = argument if isinstance(argument, bytes) else str(argument).encode()
            text += b"$%d\r\n%b\r\n" % (len(word), word)
    yield memoryview(text)


class _Wire:
    """Without TLS, one system call moves a whole value, and the GIL is free meanwhile."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self.is_plain = sock, type(sock) is socket.socket
        self._ahead = bytearray()
        """Received with a line, and not yet used."""

    def send(self, pieces: Iterable[memoryview]) -> None:
        _move(pieces, self._send_from)

    def _send_from(self, pieces: list[memoryview]) -> int:
        if self.is_plain:
            return self._socket.sendmsg(pieces)
        return self._socket.send(pieces[0][:_MOST_UNSENT_BYTES])  # TLS sends all, or times out.

    def receive(self, record: Record) -> int | None:
        line = self._line()
        if line in (b"$-1", b"_", b"+OK"):
            return None
        if line.startswith(b"-"):
            return 0 if line.startswith(b"-WRONGTYPE") else REFUSED  # That one is a bad value.
        if not (line.startswith(b"$") and line[1:].isdigit()):
            raise ConnectionError("the server's reply is no value")
        size = left = int(line[1:])
        pieces = []
        for buffer in record.buffers:
            pieces.append(buffer.data[:left])
            left -= len(pieces[-1])
        _move(pieces, self._receive_into)
        for rest in range(left, 0, -_SKIP_BYTES):
            _move([memoryview(bytearray(min(rest, _SKIP_BYTES)))], self._receive_into)
        self._line()  # The value's end.
        return size

    def _line(self) -> bytes:
        while (end := self._ahead.find(b"\r\n")) < 0:
            if len(self._ahead) > _LONGEST_LINE or not (more := self._socket.recv(8192)):
                raise ConnectionError("the server's reply was cut off")
            self._ahead += more
        line = bytes(self._ahead[:end])
        del self._ahead[: end + 2]
        return line

    def _receive_into(self, pieces: list[memoryview]) -> int:
        if count := min(len(self._ahead), len(pieces[0])):
            pieces[0][:count] = self._ahead[:count]
            del self._ahead[:count]
            return count
        if self.is_plain:
            return self._socket.recvmsg_into(pieces, 0, socket.MSG_WAITALL)[0]
        return self._socket.recv_into(pieces[0])


def _move(pieces: Iterable[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    """Each call has the whole timeout, so a link may be slow as long as it is not silent."""
    left = deque(filter(len, pieces))
    while left:
        if not (count := call(list(islice(left, _MOST_VECTORS)))):
            raise ConnectionError("the server's reply was cut off")
        while left and count >= len(left[0]):
            count -= len(left.popleft())
        if count:
            left[0] = left[0][count:]


@contextmanager
def _borrowed(sock: socket.socket) -> Iterator[_Wire]:
    """The kernel keeps the timeout meanwhile: with Python's, each call moves only a few packets."""
    wire, timeout = _Wire(sock), sock.gettimeout()
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
    if wire.is_plain:
        timeval = struct.pack("ll", *divmod(round((timeout or 0) * 1e6), 10**6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        sock.settimeout(None)
    try:
        yield wire
    except BlockingIOError:
        raise TimeoutError(f"the server was silent for {timeout:g} s") from None
    finally:
        sock.settimeout(timeout)
