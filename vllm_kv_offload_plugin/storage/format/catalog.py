"""Which records hold a request's blocks, and what their keys are."""

import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ...cache.groups import KVLayout
from ...cache.keys import Keys
from .grid import record_blocks_of
from .labels import MODEL_BYTES
from .record import FORMAT_VERSION, KEY_BYTES

_PLACE = struct.Struct("<IIQQ")


class Namespace(NamedTuple):
    """Digests of all that shaped the bytes, beyond the tokens."""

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
    """Records lie on a grid of `span` chunks. Only the first and last of an extent are shorter."""

    def __init__(
        self, layout: KVLayout, span: int, namespace: Namespace, adapter: bytes, keys: Keys
    ) -> None:
        self.layout = layout
        self.span = span
        self.namespace = namespace
        self._keys = keys
        self._prefix = namespace.model[:MODEL_BYTES]
        self._hash = hashlib.sha256(namespace.model + namespace.shard + adapter)

    def chunk_blocks(self, group: int) -> int:
        return self.layout.chunk_tokens // self.layout.groups[group].block_tokens

    def record_blocks(self, group: int) -> int:
        return self.span * self.chunk_blocks(group)

    def entries(self, group: int, extent: range, wanted: range) -> Iterator[Entry]:
        """The records of `extent`, which ends on a chunk, that hold any of the `wanted` blocks."""
        per_chunk = self.chunk_blocks(group)
        for blocks in record_blocks_of(extent, wanted, self.record_blocks(group)):
            last_key = self._keys[blocks.stop // per_chunk - 1]
            yield Entry(group, blocks, self.key(group, blocks.start, blocks.stop, last_key))

    def key(self, group: int, start: int, stop: int, last_key: bytes) -> bytes:
        """Of the record of a group's blocks `start` to `stop`, whose last chunk has `last_key`."""
        digest = self._hash.copy()
        digest.update(_PLACE.pack(FORMAT_VERSION, group, start, stop))
        digest.update(last_key)
        return self._prefix + digest.digest()[: KEY_BYTES - MODEL_BYTES]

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
