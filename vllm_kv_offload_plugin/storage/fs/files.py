"""Reads and writes whole files, past the page cache where the file system allows it."""

import ctypes
import errno
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from ...logs import ThrottledWarning
from ..scratch import Scratch
from ..tier import PAGE_BYTES, Buffer, Record, whole_pages
from .folder import GONE

_MOST_VECTORS = 1000  # The kernel takes 1,024 at once.
# Indexes and labels are smaller. On the device they would queue behind whole packs.
_SMALLEST_DIRECT_BYTES = 16 << 10
# A bad sector, or the file system's own checksum.
_DAMAGED = (errno.EIO, errno.EBADMSG, errno.EUCLEAN)
# Something that is not ours has the record's name.
_FOREIGN = (errno.EACCES, errno.EISDIR, errno.ELOOP)

T = TypeVar("T")
_warn = ThrottledWarning()


class Files:
    def __init__(self) -> None:
        self.direct = os.O_DIRECT
        self._scratch = Scratch()

    def read(self, path: str, record: Record, *, to_end: bool) -> int | None:
        """Returns the bytes read. With `to_end`, a file that is too long gives more than fit."""
        try:
            return self._directly(partial(self._read, path, record, to_end), record)
        except OSError as error:
            if error.errno in GONE:
                return None
            if error.errno not in _DAMAGED + _FOREIGN:
                raise
            _warn("The fs tier can't read %s, which counts as a miss: %s", path, error.strerror)
            return 0 if error.errno in _DAMAGED else None

    def _read(self, path: str, record: Record, to_end: bool, flags: int) -> int:
        in_place, rest = _split(record)
        scratch = self._scratch.take(whole_pages(rest.size + to_end))
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | flags)
        try:
            size = os.preadv(fd, [b.data for b in (*in_place, scratch)], 0)
        finally:
            os.close(fd)
        rest.fill(scratch[: rest.size])
        return size

    def write(self, path: str, record: Record) -> os.stat_result:
        """Into a file that exists."""
        return self._directly(partial(self._write, path, record), record)

    def _write(self, path: str, record: Record, flags: int) -> os.stat_result:
        in_place, rest = _split(record)
        scratch = self._scratch.take(whole_pages(rest.size))
        np.concatenate([*rest.buffers, np.zeros(len(scratch) - rest.size, np.uint8)], out=scratch)
        vectors = [buffer.data for buffer in (*in_place, scratch)]
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | flags)
        try:
            if os.writev(fd, vectors) != sum(map(len, vectors)):
                raise OSError(errno.ENOSPC, "only part of a record could be written")
            if len(scratch) > rest.size:
                os.ftruncate(fd, record.size)
            os.utime(fd, ns=(record.used_ns, record.used_ns))
            return os.fstat(fd)
        finally:
            os.close(fd)

    def _directly(self, move: Callable[[int], T], record: Record) -> T:
        """With O_DIRECT, until the file system has once refused it."""
        if self.direct and record.size >= _SMALLEST_DIRECT_BYTES:
            try:
                return move(os.O_DIRECT)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self.direct = 0
        return move(0)


def _split(record: Record) -> tuple[Sequence[Buffer], Record]:
    """The first buffers that O_DIRECT can use in place, and the rest, which needs a copy."""
    count = 0
    for buffer in record.buffers[:_MOST_VECTORS]:
        if len(buffer) % PAGE_BYTES or _address(buffer) % PAGE_BYTES:
            break
        count += 1
    return record.buffers[:count], Record(record.key, record.buffers[count:])


def _address(buffer: Buffer) -> int:
    if buffer.flags.writeable:  # Several times quicker than numpy's own ways.
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    return buffer.ctypes.data
