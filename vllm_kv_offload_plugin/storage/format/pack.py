"""Format version 2: many chunks of full attention in one record. See docs/storage.md.

A pack's head has a checksum for each of its prefixes. So a reader hashes what it needs in one go,
and only damage makes it look at single chunks.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ..tier import PAGE_BYTES, Buffer, page_aligned, whole_pages
from .record import KEY_BYTES

VERSION = 2
MAGIC = b"KVOP"
# Magic, version, key, bytes in a chunk, chunks.
_FIELDS = struct.Struct(f"<4sI{KEY_BYTES}sQI")
_CHECKSUM_BYTES = 16
# A head and an index each take at most a page for so many chunks, and for so many bytes of KV.
_PAGE_CHUNKS, _PAGE_KV_BYTES = 250, 4 << 20
# A record that is just under a power of two wastes least of an allocator's size class.
_ALLOCATOR_BYTES = 64


def chunks_in(pack_bytes: int, chunk_bytes: int) -> int:
    """How many chunks a full pack holds."""
    pages = pack_bytes // _PAGE_KV_BYTES
    chunks = (pack_bytes - pages * PAGE_BYTES - _ALLOCATOR_BYTES) // chunk_bytes
    return min(max(chunks, 1), max(pages, 1) * _PAGE_CHUNKS)


class Pack(NamedTuple):
    key: bytes
    chunk_bytes: int
    chunks: int

    @property
    def _prologue(self) -> bytes:
        return _FIELDS.pack(MAGIC, VERSION, self.key, self.chunk_bytes, self.chunks)

    @property
    def head_bytes(self) -> int:
        """Chunks of whole pages start on a page, as O_DIRECT needs."""
        size = _FIELDS.size + _CHECKSUM_BYTES * self.chunks
        return size if self.chunk_bytes % PAGE_BYTES else whole_pages(size)

    @property
    def size(self) -> int:
        return self.head_bytes + self.chunks * self.chunk_bytes

    def head(self, payload: Sequence[Buffer]) -> Buffer:
        content = b"".join([self._prologue, *self._checksums(payload)]).ljust(
            self.head_bytes, b"\0"
        )
        head = page_aligned(self.head_bytes)
        head[:] = np.frombuffer(content, np.uint8)
        return head

    def _checksums(self, payload: Sequence[Buffer]) -> Iterator[bytes]:
        checksum, lacking = xxhash.xxh3_128(self._prologue), self.chunk_bytes
        for buffer in payload:
            rest = buffer.data
            while len(rest) >= lacking:
                checksum.update(rest[:lacking])
                yield checksum.digest()
                rest, lacking = rest[lacking:], self.chunk_bytes
            checksum.update(rest)
            lacking -= len(rest)

    def intact_chunks(self, head: Buffer, payload: Sequence[Buffer]) -> int:
        """How many of the first chunks are right. `payload` may be only the pack's start."""

        def stored(chunks: int) -> bytes:
            end = _FIELDS.size + _CHECKSUM_BYTES * chunks
            return head[end - _CHECKSUM_BYTES : end].tobytes()

        if head[: _FIELDS.size].tobytes() != self._prologue:
            return 0
        checksum, chunks = (
            xxhash.xxh3_128(self._prologue),
            sum(map(len, payload)) // self.chunk_bytes,
        )
        for buffer in payload:
            checksum.update(buffer.data)
        if checksum.digest() == stored(chunks):
            return chunks
        checksums = enumerate(self._checksums(payload), 1)
        return max((n for n, found in checksums if found == stored(n)), default=0)


def is_whole_pack(key: bytes, value: Buffer) -> bool:
    """For a reader that does not know what to expect."""
    if len(value) < _FIELDS.size:
        return False
    pack = Pack(key, *_FIELDS.unpack_from(value.data)[3:5])
    if not pack.chunk_bytes or pack.size != len(value):
        return False
    return np.array_equal(value[: pack.head_bytes], pack.head([value[pack.head_bytes :]]))
