"""Keeps the files of all processes within one bound, by evicting the least recently used.

A record's modification time is its last use. The ledger says when room is needed, and a scan then
lists the records from the oldest on. That list stays right until it is used up: what is written or
used later is newer than all of it.
"""

import fcntl
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format.catalog import DEPTH_IN_KEY
from .folder import BLOCK_BYTES, GONE, SHARDS, Folder, shard_of, unless_gone
from .ledger import UNKNOWN, Ledger, locked

# A record's share of its directory, which grows in steps between scans.
_ENTRY_BYTES = 128
# The ledger, the top folder and tmp, with room to grow.
_FIXED_BYTES = 16 * BLOCK_BYTES
_RESCAN_AFTER_S = 3600
_CLOCK_SKEW_NS = 60 * 10**9
_SECOND_NS = 10**9
_MOST_VICTIMS = 1 << 20
_VICTIM = np.dtype([("used_ns", np.int64), ("key", np.uint8, 32)])
_TEMPORARY_NAME = re.compile(r"(?P<owner>[0-9a-f]{16})\.(?:(?P<size>\d+)\.claim|\d+\.part)")


class Age(NamedTuple):
    used_ns: int
    key: bytes

    def goes_before(self, other: "Age") -> bool:
        """A time in whole seconds may have been rounded down by the file system."""
        if (
            not self.used_ns % _SECOND_NS
            and self.used_ns // _SECOND_NS == other.used_ns // _SECOND_NS
        ):
            return self.key[DEPTH_IN_KEY] > other.key[DEPTH_IN_KEY]
        return self.used_ns <= other.used_ns


def footprint(size: int, blocks: int = 0) -> int:
    """What a record of `size` bytes takes. `blocks` is its `st_blocks`, once it has some."""
    return max(-(-size // BLOCK_BYTES) * BLOCK_BYTES, blocks * 512) + _ENTRY_BYTES


class Space:
    def __init__(self, folder: Folder, max_bytes: int) -> None:
        self._folder = folder
        self.max_bytes = max_bytes
        self._scanning = threading.Lock()
        self._victims: NDArray[np.void] = np.empty(0, _VICTIM)  # Guarded by the ledger's lock.

    def tidy(self) -> bool:
        """Remove what dead writers left. Returns whether it is this process's turn to scan."""
        with locked(self._folder) as opened:
            self._claimed_bytes()
            now = int(time.time())
            if is_due := abs(now - opened.ledger.scanned_at) > _RESCAN_AFTER_S:
                opened.ledger.scanned_at = now
            return is_due or sum(opened.ledger.used) + _FIXED_BYTES > self.max_bytes

    @contextmanager
    def claim(self, size: int, newcomer: Age) -> Iterator[str | None]:
        """Make room, and yield a stem for temporary files. None if only newer records could go.

        The claim is a locked file whose name holds its size, so it ends with its process.
        """
        stem = f"{self._folder.tmp}/{secrets.token_hex(8)}"
        path, fd = f"{stem}.{size}.claim", None
        try:
            for _ in range(3):
                with locked(self._folder) as opened:
                    has_room = self._evict(opened.ledger, size, newcomer)
                    if has_room:
                        fd = self._folder.create_file(path, os.O_RDWR | os.O_EXCL)
                        fcntl.flock(fd, fcntl.LOCK_EX)
                    stale_victims = self._victims
                if has_room is not None:
                    break
                with self._scanning:
                    if self._victims is stale_victims:  # Or another thread has just scanned.
                        self._scan()
            yield stem if fd is not None else None
        finally:
            if fd is not None:
                with suppress(OSError):
                    os.unlink(path)
                os.close(fd)

    def publish(self, files: Sequence[tuple[str, bytes, int]]) -> None:
        """Give each (temporary path, key, footprint) its name, unless another writer was first."""
        with locked(self._folder) as opened:
            new = [file for file in files if not os.path.lexists(self._folder.record(file[1]))]
            for _, key, size in new:
                opened.ledger.add(shard_of(key), size)
            opened.save()  # First, so that dying here leaves the count too high.
            for path, key, _ in new:
                os.rename(path, self._folder.record(key))

    def delete(self, keys: Sequence[bytes]) -> None:
        with locked(self._folder) as opened:
            for key in keys:
                self._remove(opened.ledger, key)

    def _remove(self, ledger: Ledger, key: bytes, if_used_ns: int | None = None) -> int:
        path = self._folder.record(key)
        try:
            status = os.lstat(path)
            if if_used_ns is not None and _used_ns(status) != if_used_ns:
                return 0
            os.unlink(path)
        except OSError as error:
            if error.errno not in GONE:
                raise
            return 0
        size = footprint(status.st_size, status.st_blocks)
        ledger.remove(shard_of(key), size)
        return size

    def _evict(self, ledger: Ledger, size: int, newcomer: Age) -> bool | None:
        """Whether there is now room for `size` more, or None if only a scan can tell."""
        if UNKNOWN in ledger.used:
            return None
        excess = sum(ledger.used) + _FIXED_BYTES + self._claimed_bytes() + size - self.max_bytes
        return self._remove_oldest(ledger, excess, 0, newcomer)

    def _remove_oldest(self, ledger: Ledger, size: int, files: int, newcomer: Age) -> bool | None:
        while size > 0 or files > 0:
            if not len(self._victims):
                return None
            used_ns, key = self._victims[0].item()
            if not Age(used_ns, key.tobytes()).goes_before(newcomer):
                return False
            self._victims = self._victims[1:]
            freed = self._remove(ledger, key.tobytes(), used_ns)
            size, files = size - freed, files - bool(freed)
        return True

    def give_up(self, size: int, files: int, newcomer: Age) -> bool:
        """The file system is full below our bound. Returns whether older records made room."""
        for _ in range(2):
            with locked(self._folder) as opened:
                has_room = self._remove_oldest(opened.ledger, size, files, newcomer)
            if has_room is not None:
                return has_room
            self.scan()
        return False

    def _claimed_bytes(self) -> int:
        """Sum the living writers' claims, and delete the files of all others."""
        tmp = self._folder.tmp
        names = [match for name in os.listdir(tmp) if (match := _TEMPORARY_NAME.fullmatch(name))]
        claims = {
            m["owner"]: int(m["size"]) for m in names if m["size"] and _is_held(f"{tmp}/{m[0]}")
        }
        for match in names:
            if match["owner"] not in claims:
                with unless_gone():
                    os.unlink(f"{tmp}/{match[0]}")
        return sum(claims.values())

    def scan(self) -> None:
        with self._scanning:
            self._scan()

    def _scan(self) -> None:
        """Correct the ledger and list the victims, holding no lock for long."""
        victims = [np.empty(0, _VICTIM)]
        with locked(self._folder) as opened:
            before = opened.ledger
        sizes = []
        for shard in range(SHARDS):
            size, found = self._scan_shard(shard)
            sizes.append(size)
            victims.append(found)
            if sum(map(len, victims)) > 2 * _MOST_VICTIMS:
                victims = [_oldest(victims)]
        oldest = _oldest(victims)
        with locked(self._folder) as opened:
            for shard, size in enumerate(sizes):
                opened.ledger.correct(shard, size, before)
            opened.ledger.scanned_at = int(time.time())
            self._victims = oldest

    def _scan_shard(self, shard: int) -> tuple[int, NDArray[np.void]]:
        path = self._folder.shards[shard]
        size, times, keys = 0, [], []
        for key, status in self._folder.records_in(shard):
            size += footprint(status.st_size, status.st_blocks)
            times.append(_used_ns(status))
            keys.append(key)
        found = np.empty(len(keys), _VICTIM)
        found["used_ns"] = times
        found["key"] = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, 32)
        # A directory does not shrink when its entries go.
        unused_directory = os.stat(path).st_blocks * 512 - len(keys) * _ENTRY_BYTES
        return size + max(unused_directory, BLOCK_BYTES), found


def _used_ns(status: os.stat_result) -> int:
    """A time in the future would keep a record for ever, so it counts as long ago."""
    return status.st_mtime_ns if status.st_mtime_ns < time.time_ns() + _CLOCK_SKEW_NS else 0


def _oldest(parts: Sequence[NDArray[np.void]]) -> NDArray[np.void]:
    victims = np.concatenate(parts)
    depths = victims["key"][:, DEPTH_IN_KEY].copy().view(">u4").ravel().astype(np.int64)
    order: NDArray[np.intp] = np.lexsort((-depths, victims["used_ns"]))
    return victims[order[:_MOST_VICTIMS]]


def _is_held(path: str) -> bool:
    with unless_gone():
        fd = os.open(path, os.O_RDWR)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(fd)
    return False
