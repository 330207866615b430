"""Reads and writes whole files, past the page cache where the file system allows it."""

import ctypes
import errno
import os
import threading
from collections.abc import Sequence

import numpy as np

from ..scratch import Scratch, whole_pages
from ..tier import Buffer, Record
from .folder import BLOCK_BYTES, GONE, Folder

_MOST_VECTORS = 1000  # The kernel takes 1,024 at once.
# Indexes and labels are smaller. On the device they would queue behind whole packs.
_SMALLEST_DIRECT_BYTES = 16 << 10


class Files:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.direct = os.O_DIRECT
        self._local = threading.local()
        self._scratch = Scratch()

    def read(self, path: str, record: Record, *, to_end: bool) -> int | None:
        """Returns the bytes read. With `to_end`, a file that is too long gives more than fit."""
        try:
            return self._read(path, record, to_end)
        except OSError as error:
            if error.errno in GONE:
                return None
            if error.errno in (errno.EBADMSG, errno.EUCLEAN):  # The file system's own checksum.
                return 0
            self._give_up_direct(error)
            return self.read(path, record, to_end=to_end)

    def _read(self, path: str, record: Record, to_end: bool) -> int:
        in_place, rest = _split(record)
        scratch = self._scratch.take(whole_pages(rest.size + to_end))
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | self._flags(record))
        try:
            size = os.preadv(fd, [b.data for b in (*in_place, scratch)], 0)
        finally:
            os.close(fd)
        rest.fill(scratch[: rest.size])
        return size

    def write(self, path: str, record: Record) -> os.stat_result:
        try:
            return self._write(path, record)
        except OSError as error:
            self._give_up_direct(error)
            return self._write(path, record)

    def _write(self, path: str, record: Record) -> os.stat_result:
        in_place, rest = _split(record)
        scratch = self._scratch.take(whole_pages(rest.size))
        np.concatenate([*rest.buffers, np.zeros(len(scratch) - rest.size, np.uint8)], out=scratch)
        vectors = [buffer.data for buffer in (*in_place, scratch)]
        fd = self._folder.create_file(path, os.O_WRONLY | os.O_TRUNC | self._flags(record))
        try:
            if os.writev(fd, vectors) != sum(map(len, vectors)):
                raise OSError(errno.ENOSPC, "only part of a record could be written")
            os.ftruncate(fd, record.size)
            os.utime(fd, ns=(record.used_ns, record.used_ns))
            return os.fstat(fd)
        finally:
            os.close(fd)

    def _flags(self, record: Record) -> int:
        return self.direct if record.size >= _SMALLEST_DIRECT_BYTES else 0

    def _give_up_direct(self, error: OSError) -> None:
        """Raises the error again, unless O_DIRECT may have caused it."""
        if error.errno not in (errno.EINVAL, errno.EFAULT) or getattr(
            self._local, "gave_up", False
        ):
            raise error
        self.direct, self._local.gave_up = 0, True


def _split(record: Record) -> tuple[Sequence[Buffer], Record]:
    """The first buffers that O_DIRECT can use in place, and the rest, which needs a copy."""
    count = 0
    for buffer in record.buffers[:_MOST_VECTORS]:
        if len(buffer) % BLOCK_BYTES or _address(buffer) % BLOCK_BYTES:
            break
        count += 1
    return record.buffers[:count], Record(record.key, record.buffers[count:])


def _address(buffer: Buffer) -> int:
    if buffer.flags.writeable:  # Several times quicker than numpy's own ways.
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    return buffer.ctypes.data
