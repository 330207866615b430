"""Keeps the files of all processes within one bound, by evicting the least recently used.

A record's modification time is its last use. The ledger says when space is needed, and a scan then
lists the records from the oldest on. That list stays right until it is used up: what is written or
used later is newer than all of it.

Writers don't wait for housekeeping. Scans run on a thread of their own, which also removes what
lies beyond a lowered bound. A writer evicts at most twice what it writes.
"""

import fcntl
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy

from ...logs import ThrottledWarning
from ..tier import PAGE_BYTES
from .folder import SHARDS, Folder, shard_of, unless_gone
from .ledger import UNKNOWN, Ledger, LedgerLock
from .scan import NO_VICTIMS, Age, footprint, scan

# The ledger, the top folder and tmp, with some to spare.
_FIXED_BYTES = 16 * PAGE_BYTES
# How much a process may add to a full folder while a scan looks for victims.
_OVERDRAFT_SHARE = 0.01
_RESCAN_AFTER_S = 3600
_LOOK_AT_ALL_SHARDS_S = 1.0
_SCANS_FOR_A_WRITE = 3
_CLOSE_WAIT_S = 1.0
_NEWEST = Age((1 << 62) - 1, b"")
# Earlier releases write their records in parts beside the claim.
_TEMPORARY_NAME = re.compile(r"(?P<owner>[0-9a-f]{16})\.(?:(?P<size>\d+)\.claim|\d+\.part)")

_warn = ThrottledWarning()


class Space:
    """The ledger's lock guards the fields of this class too."""

    def __init__(self, folder: Folder, max_bytes: int) -> None:
        self._folder = folder
        self.max_bytes = max_bytes
        self._victims = NO_VICTIMS
        self._watch = _Watch(folder)
        self._scanned = threading.Event()
        """Clear while a scan runs."""
        self._scanned.set()
        self._thread: threading.Thread | None = None
        self._overdraft = 0

    def start(self) -> None:
        """Remove what dead writers left, and scan if that is due or the folder is too large."""
        with LedgerLock(self._folder) as lock:
            self._claimed_bytes()
            now = int(time.time())
            if is_due := abs(now - lock.ledger.scanned_at) > _RESCAN_AFTER_S:
                lock.ledger.scanned_at = now
            if is_due or _used(lock.ledger) > self.max_bytes:
                self._start_scan()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.join(_CLOSE_WAIT_S)

    @contextmanager
    def claim(self, size: int, newcomer: Age) -> Iterator[str | None]:
        """Make space, and yield an empty temporary file. None if only newer records could go.

        The file is locked, and its name holds the size, so the claim ends with its process.
        """
        if size > self.max_bytes // 2:
            yield None
            return
        path = f"{self._folder.tmp}/{secrets.token_hex(8)}.{size}.claim"
        with ExitStack() as stack:
            with LedgerLock(self._folder) as lock:
                fits = _used(lock.ledger) + self._claimed_bytes() + size <= self.max_bytes
                fd = self._folder.create_file(path, os.O_RDWR | os.O_EXCL)
                stack.callback(os.close, fd)
                stack.enter_context(_deleted_afterwards(path))
                fcntl.flock(fd, fcntl.LOCK_EX)
            yield path if fits or self.make_space(size, newcomer, self.max_bytes) else None

    def publish(self, path: str, key: bytes, status: os.stat_result) -> None:
        """Give a claimed file the record's name, unless another writer was first."""
        name, shard = self._folder.record(key), shard_of(key)
        with LedgerLock(self._folder) as lock:
            if not os.path.lexists(name):
                self._watch.check(lock.ledger, shard)
                lock.ledger.add(shard, footprint(status.st_size, status.st_blocks))
                lock.save()  # First, so that dying here leaves the count too high.
                os.rename(path, name)
                self._watch.note(lock.ledger, shard)
            if self._watch.has_seen_others:
                self._start_scan()

    def make_space(self, size: int, newcomer: Age, bound: int) -> bool:
        """For a claim, or with a `bound` of 0 because the file system itself is full."""
        for _ in range(_SCANS_FOR_A_WRITE):
            with LedgerLock(self._folder) as lock:
                has_space = self._evict(lock, newcomer, bound, 2 * size, counts_claims=True)
                if has_space is not None:
                    return has_space
                self._start_scan()
                held = max(sum(lock.ledger.used), self.max_bytes)
                if bound and self._overdraft + size <= held * _OVERDRAFT_SHARE:
                    self._overdraft += size
                    return True
            self._scanned.wait()
        return False

    def _evict(
        self, lock: LedgerLock, newcomer: Age, bound: int, most: float, *, counts_claims: bool
    ) -> bool | None:
        """Whether the bound now holds, or `most` bytes have gone. None if only a scan can tell."""

        def excess() -> float:
            return _used(lock.ledger) + (self._claimed_bytes() if counts_claims else 0) - bound

        self._watch.check_all(lock)
        lacking = excess()
        while min(lacking, most) > 0:
            if lacking == math.inf or not len(self._victims):
                return None
            used_ns, key = self._victims[0].item()
            victim = Age(used_ns, key.tobytes())
            self._watch.check(lock.ledger, shard_of(victim.key))
            if self._watch.has_seen_others:
                return None
            if not victim.goes_before(newcomer):
                return False
            self._victims = self._victims[1:]
            freed = remove(self._folder, lock.ledger, victim.key, used_ns)
            self._watch.note(lock.ledger, shard_of(victim.key))
            most -= freed
            lacking = excess() if lock.give_way() else lacking - freed
        self._overdraft = 0
        return True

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

    def _start_scan(self) -> None:
        if self._scanned.is_set():
            self._scanned.clear()
            self._victims, self._watch.has_seen_others = NO_VICTIMS, False
            self._thread = threading.Thread(target=self._tidy, name="kv-offload-scan", daemon=True)
            self._thread.start()

    def _tidy(self) -> None:
        try:
            with unless_gone():  # The next writer makes the folder anew.
                self._scan()
                with LedgerLock(self._folder) as lock:
                    had_victims = len(self._victims)
                    fits = self._evict(lock, _NEWEST, self.max_bytes, math.inf, counts_claims=False)
                    if had_victims and fits is None:
                        self._start_scan()
        except OSError as error:
            _warn("The fs tier can't tidy %s, and may refuse writes: %s", self._folder.path, error)

    def _scan(self) -> None:
        try:
            with LedgerLock(self._folder) as lock:
                before = deepcopy(lock.ledger)
                for shard in range(SHARDS):
                    self._watch.note(lock.ledger, shard)
                    lock.give_way()
            sizes, victims = scan(self._folder)
            with LedgerLock(self._folder) as lock:
                for shard, size in enumerate(sizes):
                    lock.ledger.correct(shard, size, before)
                lock.ledger.scanned_at = int(time.time())
                self._victims = victims
        finally:
            self._scanned.set()


class _Watch:
    """Notices files that were added or deleted by hand: a shard changes, and its ledger doesn't."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._noted: dict[int, tuple[object, int | None]] = {}
        self._next_look = 0.0
        self.has_seen_others = False

    def note(self, ledger: Ledger, shard: int) -> None:
        self._noted[shard] = ledger.changes(shard), self._folder.changed_ns(shard)

    def check(self, ledger: Ledger, shard: int) -> None:
        changes, changed_ns = self._noted.get(shard, (None, None))
        if changes == ledger.changes(shard) and changed_ns != self._folder.changed_ns(shard):
            self.has_seen_others = True

    def check_all(self, lock: LedgerLock) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_AT_ALL_SHARDS_S
            for shard in range(SHARDS):
                self.check(lock.ledger, shard)
                lock.give_way()


def remove(folder: Folder, ledger: Ledger, key: bytes, if_used_ns: int | None = None) -> int:
    """Returns the bytes freed."""
    with unless_gone():
        status = os.lstat(path := folder.record(key))
        if if_used_ns in (None, status.st_mtime_ns):
            os.unlink(path)
            ledger.remove(shard_of(key), size := footprint(status.st_size, status.st_blocks))
            return size
    return 0


def _used(ledger: Ledger) -> float:
    return math.inf if UNKNOWN in ledger.used else sum(ledger.used) + _FIXED_BYTES


@contextmanager
def _deleted_afterwards(path: str) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(path)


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
