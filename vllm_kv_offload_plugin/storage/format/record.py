"""A plain record: its bytes, then a trailer that proves them. See docs/storage.md.

The trailer comes last so that the KV starts on a page, as O_DIRECT needs.
"""

import struct
from collections.abc import Sequence

import numpy as np
import xxhash

from ..tier import Buffer, Record, Tier

VERSION = 1
KEY_BYTES = 32

MAGIC = b"KVOR"
_FIELDS = struct.Struct(f"<4sI{KEY_BYTES}sQ")  # Magic, version, key, length of the KV.
TRAILER_BYTES = _FIELDS.size + 16


def _trailer(key: bytes, payload: Sequence[Buffer], version: int) -> bytes:
    fields = _FIELDS.pack(MAGIC, version, key, sum(map(len, payload)))
    checksum = xxhash.xxh3_128()
    for buffer in payload:
        checksum.update(buffer.data)
    checksum.update(fields)
    return fields + checksum.digest()


def seal(key: bytes, payload: Sequence[Buffer], version: int = VERSION) -> list[Buffer]:
    """The buffers to store."""
    return [*payload, np.frombuffer(_trailer(key, payload, version), dtype=np.uint8)]


def blank(payload: Sequence[Buffer]) -> list[Buffer]:
    """The buffers to read a record into. The reader sets their size, never the stored bytes."""
    return [*payload, np.zeros(TRAILER_BYTES, dtype=np.uint8)]


def is_intact(
    key: bytes, buffers: Sequence[Buffer], stored_size: int, version: int = VERSION
) -> bool:
    """Nothing stored is parsed: the trailer must equal the one that `seal` would write."""
    return stored_size == sum(map(len, buffers)) and (
        buffers[-1].tobytes() == _trailer(key, buffers[:-1], version)
    )


def read_small(tier: Tier, key: bytes, size: int, version: int = VERSION) -> bytes | None:
    """The content of an index or a label. None if there is none, and empty if it is damaged."""
    buffers = blank([np.zeros(size, np.uint8)])
    if (stored_size := tier.read([Record(key, buffers)])[0]) is None:
        return None
    return buffers[0].tobytes() if is_intact(key, buffers, stored_size, version) else b""
