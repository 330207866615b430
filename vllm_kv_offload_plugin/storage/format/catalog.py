"""Which records hold a request's blocks, and what their keys are."""

import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...cache.authors import AUTHOR_BYTES, NOBODY
from ...cache.groups import KVLayout
from ...cache.keys import Keys
from ..tier import Buffer, Tier
from . import pack, record
from .grid import pack_chunks, record_blocks_of, span_chunks
from .index import ID_BYTES
from .labels import MODEL_BYTES
from .record import KEY_BYTES

_PLACE = struct.Struct("<IIQQ")
_DEPTH = struct.Struct(">I")


class Namespace(NamedTuple):
    """Digests of all that the bytes depend on, beyond the tokens."""

    model: bytes
    """The same on all ranks. Keys start with it, so that a model's records can be told apart."""
    shard: bytes
    label: str = ""
    """The model, as an operator would know it."""


class Entry(NamedTuple):
    group: int
    blocks: range
    key: bytes


class Catalog:
    """Plain records lie on a grid of `span` chunks, and packs on one of `pack_chunks`."""

    def __init__(
        self,
        layout: KVLayout,
        tier: Tier,
        chunk_bytes: int,
        namespace: Namespace,
        keys: Keys,
        author: bytes = NOBODY,
    ) -> None:
        """`chunk_bytes` is the most that a chunk of one group of full attention has on any rank."""
        self.layout = layout
        self.span = span_chunks(layout, tier)
        self.pack_chunks = pack_chunks(layout, tier, chunk_bytes)
        self.namespace = namespace
        self.keys = keys
        self._prefix = namespace.model[:MODEL_BYTES]
        self._author = author
        self._hash = hashlib.sha256(namespace.model + namespace.shard + author)

    def chunk_blocks(self, group: int) -> int:
        return self.layout.chunk_tokens // self.layout.groups[group].block_tokens

    def record_blocks(self, group: int) -> int:
        return self.span * self.chunk_blocks(group)

    def entries(self, group: int, extent: range, wanted: range) -> Iterator[Entry]:
        """The records of `extent`, which ends on a chunk, that hold any of the `wanted` blocks."""
        per_chunk = self.chunk_blocks(group)
        for blocks in record_blocks_of(extent, wanted, self.record_blocks(group)):
            last_key = self.keys[blocks.stop // per_chunk - 1]
            yield Entry(group, blocks, self.key(group, blocks.start, blocks.stop, last_key))

    def key(self, group: int, start: int, stop: int, last_key: bytes) -> bytes:
        """Of the record of a group's blocks `start` to `stop`, whose last chunk has `last_key`."""
        digest = self._hash.copy()
        digest.update(_PLACE.pack(record.VERSION, group, start, stop))
        digest.update(last_key)
        if self._author:
            return self._named(start // self.chunk_blocks(group), digest.digest())
        return (self._prefix + digest.digest())[:KEY_BYTES]

    def _named(self, chunk: int, digest: bytes) -> bytes:
        return (self._prefix + _DEPTH.pack(chunk) + self._author + digest)[:KEY_BYTES]

    @property
    def chunks(self) -> int:
        return len(self.keys)

    def ids(self, chunks: range) -> Buffer:
        """A row for each of these chunks that the request has."""
        keys = np.frombuffer(self.keys.between(chunks.start, chunks.stop), np.uint8)
        return keys.reshape(-1, self.keys.width)[:, :ID_BYTES]

    def pack_key(self, group: int, chunks: range, last_id: Buffer) -> bytes:
        return self._deep_key(b"pack", group, chunks.start, chunks.stop, last_id)

    def index_key(self, group: int, chunk: int) -> bytes:
        """Of the pack that begins at this chunk."""
        first_id = self.ids(range(chunk, chunk + 1))[0]
        return self._deep_key(b"index", group, chunk, self.pack_chunks, first_id)

    def _deep_key(self, kind: bytes, group: int, start: int, size: int, chunk_id: Buffer) -> bytes:
        digest = self._hash.copy()
        digest.update(_PLACE.pack(pack.VERSION, group, start, size) + kind + chunk_id.tobytes())
        return self._named(start, digest.digest())

    def needed_entries(self, group: int, end_chunk: int, request_tokens: int) -> list[Entry]:
        """The records that a window or state needs for a request to resume at `end_chunk`."""
        extent, wanted = self._needs(group, end_chunk, request_tokens)
        return list(self.entries(group, extent, wanted)) if wanted else []

    def last_entry(self, group: int, end_chunk: int, request_tokens: int = 0) -> Entry | None:
        """The last record that the group needs to resume at `end_chunk`, if it needs any."""
        extent, wanted = self._needs(group, end_chunk, request_tokens)
        return next(self.entries(group, extent, extent[-1:])) if wanted else None

    def _needs(self, group: int, end_chunk: int, request_tokens: int) -> tuple[range, range]:
        needed, end = self.layout.groups[group].needed_blocks, end_chunk * self.layout.chunk_tokens
        return needed(end), needed(end, request_tokens)


DEPTH_IN_KEY = slice(MODEL_BYTES, MODEL_BYTES + _DEPTH.size)
"""Where the key of a pack or an index has its first chunk's number, big-endian.

Of records whose times of use can't be told apart, the deepest should be evicted first.
"""
AUTHOR_IN_KEY = slice(DEPTH_IN_KEY.stop, DEPTH_IN_KEY.stop + AUTHOR_BYTES)
"""Format version 3: where the key of a record that has an author says whose it is."""


def with_authors(model: bytes) -> bytes:
    """A model's records that have an author lie under a digest of their own."""
    return hashlib.sha256(b"with authors " + model).digest()
