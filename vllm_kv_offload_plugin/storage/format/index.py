"""Format version 2: a small record that says which chunks a pack holds.

It is named by the pack's first chunk, so a request finds a pack that it shares only the start of.
"""

from collections.abc import Sequence

import numpy as np

from ..tier import Buffer
from . import record
from .pack import VERSION

ID_BYTES = 16
"""A chunk's id is the start of its key."""
_COUNT = np.dtype("<u4")


def seal(key: bytes, ids: Buffer, most_chunks: int) -> list[Buffer]:
    """`ids` has a row for each chunk."""
    payload = _payload(most_chunks)
    payload[: _COUNT.itemsize].view(_COUNT)[0] = len(ids)
    payload[_COUNT.itemsize :][: ids.size] = ids.ravel()
    return record.seal(key, [payload], VERSION)


def blank(most_chunks: int) -> list[Buffer]:
    return record.blank([_payload(most_chunks)])


def ids_in(key: bytes, buffers: Sequence[Buffer], stored_size: int) -> Buffer:
    """It has no rows if the record is damaged."""
    if not record.is_intact(key, buffers, stored_size, VERSION):
        return np.empty((0, ID_BYTES), np.uint8)
    count, ids = np.split(buffers[0], [_COUNT.itemsize])
    return ids.reshape(-1, ID_BYTES)[: count.view(_COUNT)[0]]


def size(most_chunks: int) -> int:
    return _COUNT.itemsize + most_chunks * ID_BYTES + record.TRAILER_BYTES


def _payload(most_chunks: int) -> Buffer:
    return np.zeros(size(most_chunks) - record.TRAILER_BYTES, np.uint8)
