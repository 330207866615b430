"""Measures the folder, and lists its records in the order of their eviction."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format.catalog import DEPTH_IN_KEY
from ..tier import PAGE_BYTES, whole_pages
from .folder import SHARDS, Folder, unless_gone

# A record's share of its directory, which grows in steps between scans.
_ENTRY_BYTES = 128
_SECOND_NS = 10**9
# Another host's clock may be ahead of ours by this much.
_CLOCK_SKEW_NS = 5 * _SECOND_NS
_MOST_VICTIMS = 1 << 20
_VICTIM = np.dtype([("used_ns", np.int64), ("key", np.uint8, 32)])

Victims = NDArray[np.void]
NO_VICTIMS: Victims = np.empty(0, _VICTIM)


class Age(NamedTuple):
    used_ns: int
    key: bytes

    def goes_before(self, other: "Age") -> bool:
        if self.used_ns > time.time_ns():  # The clock was set back, so this time means nothing.
            return True
        # A time in whole seconds may have been rounded down by the file system.
        if self.used_ns == other.used_ns - other.used_ns % _SECOND_NS:
            return self.key[DEPTH_IN_KEY] > other.key[DEPTH_IN_KEY]
        return self.used_ns <= other.used_ns


def footprint(size: int, blocks: int = 0) -> int:
    """What a record of `size` bytes takes. `blocks` is its `st_blocks`, once it has some."""
    return max(whole_pages(size), blocks * 512) + _ENTRY_BYTES


def scan(folder: Folder) -> tuple[list[int], Victims]:
    """The bytes in each shard, and the oldest records. Takes no lock."""
    sizes, victims = [], []
    for shard in range(SHARDS):
        records = list(folder.records_in(shard))
        found = np.empty(len(records), _VICTIM)
        found["used_ns"] = [status.st_mtime_ns for _, status in records]
        found["key"] = np.frombuffer(b"".join(key for key, _ in records), np.uint8).reshape(-1, 32)
        victims.append(found)
        if sum(map(len, victims)) > 2 * _MOST_VICTIMS:
            victims = [_oldest(victims)]
        unused = 0
        with unless_gone():  # A directory does not shrink when its entries go.
            unused = os.stat(folder.shards[shard]).st_blocks * 512 - len(records) * _ENTRY_BYTES
        files = sum(footprint(status.st_size, status.st_blocks) for _, status in records)
        sizes.append(files + max(unused, PAGE_BYTES))
    return sizes, _oldest(victims)


def _oldest(parts: Sequence[Victims]) -> Victims:
    """A time in the future would keep a record for ever, so those go first."""
    victims = np.concatenate(parts)
    depths = victims["key"][:, DEPTH_IN_KEY].copy().view(">u4").ravel().astype(np.int64)
    is_past = victims["used_ns"] < time.time_ns() + _CLOCK_SKEW_NS
    order: NDArray[np.intp] = np.lexsort((-depths, victims["used_ns"], is_past))
    return victims[order[:_MOST_VICTIMS]]
