"""How many bytes each shard holds, in one small file that all processes share.

It only saves scans. A process that dies leaves it too high, never too low, and a scan corrects it.
"""

import fcntl
import os
import secrets
import struct
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import xxhash

from .folder import SHARDS, Folder

UNKNOWN = -1

_MAGIC = b"KVOL"
_VERSION = 1
_BODY = struct.Struct(f"<4sIQq{3 * SHARDS}q")
_TURN_S = 0.01
# Long enough for those who wait to wake up: flock does not serve them in order.
_PAUSE_S = 0.005


@dataclass
class Ledger:
    generation: int
    """Changes when the file is rebuilt, which voids the scans under way."""
    scanned_at: int
    used: list[int]
    added: list[int]
    """`added` and `removed` only grow. They tell a scan what changed while it ran."""
    removed: list[int]

    def add(self, shard: int, size: int) -> None:
        self.added[shard] += size
        if self.used[shard] != UNKNOWN:
            self.used[shard] += size

    def remove(self, shard: int, size: int) -> None:
        self.removed[shard] += size
        if self.used[shard] != UNKNOWN:
            self.used[shard] = max(self.used[shard] - size, 0)

    def changes(self, shard: int) -> tuple[int, int, int]:
        """Differs whenever an engine has added a record to the shard, or removed one."""
        return self.generation, self.added[shard], self.removed[shard]

    def correct(self, shard: int, scanned: int, before: "Ledger") -> None:
        """A scan that began at `before` found `scanned` bytes."""
        if self.generation == before.generation:
            most = scanned + self.added[shard] - before.added[shard]
            least = max(scanned - self.removed[shard] + before.removed[shard], 0)
            used = self.used[shard]
            self.used[shard] = most if used == UNKNOWN else min(max(used, least), most)

    def encode(self) -> bytes:
        counts = (*self.used, *self.added, *self.removed)
        body = _BODY.pack(_MAGIC, _VERSION, self.generation, self.scanned_at, *counts)
        return body + xxhash.xxh3_64_digest(body)

    @classmethod
    def decode(cls, data: bytes) -> "Ledger":
        """A damaged or empty file gives a ledger that knows nothing."""
        body = data[: _BODY.size]
        if len(body) == _BODY.size and data[_BODY.size :] == xxhash.xxh3_64_digest(body):
            magic, version, generation, scanned_at, *counts = _BODY.unpack(body)
            if (magic, version) == (_MAGIC, _VERSION):
                return cls(
                    generation, scanned_at, *(counts[n * SHARDS :][:SHARDS] for n in range(3))
                )
        return cls(secrets.randbits(64), 0, [UNKNOWN] * SHARDS, [0] * SHARDS, [0] * SHARDS)


class LedgerLock:
    """The lock under which records appear and disappear. Reads don't take it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        while True:
            with ExitStack() as stack:
                self._fd = self._folder.create_file(self._folder.ledger, os.O_RDWR)
                stack.callback(os.close, self._fd)
                fcntl.flock(self._fd, fcntl.LOCK_EX)
                if os.fstat(self._fd).st_nlink:  # Or it was deleted, and others lock a new one.
                    self._turn_ends = time.monotonic() + _TURN_S
                    self._saved = os.pread(self._fd, 2 * _BODY.size, 0)
                    self.ledger = Ledger.decode(self._saved)
                    stack.callback(self.save)
                    self._release = stack.pop_all().close
                    return self

    def __exit__(self, *error: object) -> None:
        self._release()

    def give_way(self) -> bool:
        """Call this in every loop. Returns whether others had the lock, so that `ledger` is new."""
        if time.monotonic() < self._turn_ends:
            return False
        self._release()
        time.sleep(_PAUSE_S)
        self.__enter__()
        return True

    def save(self) -> None:
        data = self.ledger.encode()
        if data != self._saved:
            os.pwrite(self._fd, data, 0)
            if len(self._saved) > len(data):
                os.ftruncate(self._fd, len(data))
            self._saved = data
