"""Format version 3: a model's named list of prefixes, which engines share through a tier.

Values can't be replaced, and a reader must know their size. So a small head, which is deleted and
written anew, names the list by its checksum and length.
"""

import hashlib
import struct

import msgspec
import numpy as np
import xxhash

from ...cache.authors import AUTHOR_BYTES
from ..tier import Record, Tier
from . import record

VERSION = 3
_HEAD = struct.Struct("<16sQ")
LARGEST_LIST = 64 << 20
_WIDEST_KEY = 64


class Prefix(msgspec.Struct, frozen=True, array_like=True):
    name: str
    changed_ns: int
    author: bytes = b""
    key_bytes: int = 1
    keys: bytes = b""
    """Of its chunks, side by side. There are none once it has been released."""

    def __post_init__(self) -> None:
        is_whole = 0 < self.key_bytes <= _WIDEST_KEY and not len(self.keys) % self.key_bytes
        if not is_whole or len(self.author) not in (0, AUTHOR_BYTES):
            raise ValueError("not a prefix")


def encode(prefixes: list[Prefix]) -> bytes:
    return msgspec.msgpack.encode(prefixes)


def decode(content: bytes) -> list[Prefix]:
    try:
        return msgspec.msgpack.decode(content, type=list[Prefix])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []


def head_of(content: bytes) -> bytes:
    return _HEAD.pack(xxhash.xxh3_128_digest(content), len(content))


class StoredList:
    def __init__(self, tier: Tier, key_start: bytes, model: bytes, name: str) -> None:
        self._tier, self._key_start, self._seed = tier, key_start, model + name.encode()
        self._head_key = self._key(b"")

    def _key(self, head: bytes) -> bytes:
        return (self._key_start + hashlib.sha256(self._seed + head).digest())[: record.KEY_BYTES]

    def head(self) -> bytes | None:
        if not self._tier.contains([self._head_key])[0]:  # It may have expired.
            return None
        return record.read_small(self._tier, self._head_key, _HEAD.size, VERSION)

    def read(self, head: bytes) -> bytes | None:
        if (size := _HEAD.unpack(head)[1]) > LARGEST_LIST:
            return None
        content = record.read_small(self._tier, self._key(head), size, VERSION)
        if content == b"" and self._tier.settings.writes:  # Damaged, and in the way of a good one.
            self._tier.delete([self._key(head)])
        return content

    def write(self, content: bytes, used_ns: int) -> None:
        """If the tier has it already, it is only marked as used."""
        head, earlier = head_of(content), self.head()
        self._put(self._key(head), content, used_ns)
        if earlier not in (None, head):
            self._tier.delete([self._head_key, self._key(earlier or b"")])
        self._put(self._head_key, head, used_ns)

    def _put(self, key: bytes, content: bytes, used_ns: int) -> None:
        if not self._tier.refresh([Record(key, (), used_ns)])[0]:
            buffers = record.seal(key, [np.frombuffer(content, np.uint8)], VERSION)
            self._tier.write([Record(key, buffers, used_ns)])
