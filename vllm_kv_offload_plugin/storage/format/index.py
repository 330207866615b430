"""Format version 2: a small record that says which chunks a pack holds.

It is named by the pack's first chunk, so a request finds a pack that it shares only the start of.
"""

import struct

import numpy as np

from ..tier import Buffer, Tier
from . import record
from .pack import VERSION

ID_BYTES = 16
"""A chunk's id is the start of its key."""
_COUNT = struct.Struct("<I")


def size(most_chunks: int) -> int:
    """Without the trailer."""
    return _COUNT.size + most_chunks * ID_BYTES


def seal(key: bytes, ids: Buffer, most_chunks: int) -> list[Buffer]:
    """`ids` has a row for each chunk."""
    content = (_COUNT.pack(len(ids)) + ids.tobytes()).ljust(size(most_chunks), b"\0")
    return record.seal(key, [np.frombuffer(content, np.uint8)], VERSION)


def read(tier: Tier, key: bytes, most_chunks: int) -> Buffer | None:
    """None if there is no such index. A damaged one has no rows."""
    if (content := record.read_small(tier, key, size(most_chunks), VERSION)) is None:
        return None
    ids = np.frombuffer(content[_COUNT.size :], np.uint8).reshape(-1, ID_BYTES)
    return ids[: int.from_bytes(content[: _COUNT.size], "little")]
