"""One file for each record."""

import errno
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import Field, field_validator

from ...config import ConfigError, Place, Size
from ...logs import logger
from ...sizes import format_size
from ..tier import LARGE_PACK_BYTES, ExpiringSettings, Listing, Record, Tier
from .files import Files
from .folder import GONE, SHARDS, Folder, unless_gone
from .ledger import UNKNOWN, LedgerLock
from .scan import Age, footprint
from .space import Space, remove

_SMALLEST_BOUND = 1 << 20
_DEFAULT_SHARE = 0.5
_FULL = (errno.ENOSPC, errno.EDQUOT)
# Other programs, and our other writers, may take the space that was made.
_TRIES = 3
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_WRONG_PATH = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.EROFS, errno.ENOENT)


class FsSettings(ExpiringSettings):
    root_dir: Place = Field(min_length=1, description="the folder for the cache")
    max_bytes: Size | None = None
    group_access: bool = False

    @field_validator("max_bytes")
    @classmethod
    def _check_bound(cls, max_bytes: int | None) -> int | None:
        if max_bytes is not None and max_bytes < _SMALLEST_BOUND:
            raise ValueError(f'{max_bytes} bytes hold next to nothing. Give at least "1MiB"')
        return max_bytes


class FsTier(Tier):
    Settings = FsSettings
    settings: FsSettings
    pack_bytes = LARGE_PACK_BYTES
    runs_in_helper = True

    def __init__(self, settings: FsSettings) -> None:
        super().__init__(settings)
        try:
            root = Path(settings.root_dir).expanduser().absolute()
        except RuntimeError:
            raise ConfigError(
                f"root_dir {settings.root_dir!r} names an unknown user's home. Give a full path."
            ) from None
        self._folder = Folder(root, settings.group_access)
        self._files = Files()
        self._space: Space | None = None
        self._preparing = threading.Lock()

    def open(self) -> None:
        if not self.settings.writes:
            return
        try:
            self._prepared()
        except OSError as error:
            if error.errno in _NO_LOCKS:
                raise ConfigError(
                    f"The fs tier needs flock, which root_dir {self.settings.root_dir!r} lacks: "
                    f"{error}. Mount it with locks (on Lustre, -o flock), or set "
                    '"access_mode": "read".'
                ) from None
            if error.errno not in _WRONG_PATH:
                raise
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"The fs tier can't write in root_dir {self.settings.root_dir!r}: {error}. Choose "
            'a folder that this user may write, or set "access_mode": "read".'
        )

    @contextmanager
    def for_trial(self) -> Iterator[Tier]:
        """In a folder of its own, or it would enforce its bound on an engine's records."""
        ours = self._folder.path
        try:
            nearest = next(folder for folder in (ours, *ours.parents) if folder.exists())
            scratch = TemporaryDirectory(prefix="trial-", dir=nearest)
        except OSError as error:
            raise self._unwritable(error) from None
        with scratch as root:
            yield FsTier(self.settings.model_copy(update={"root_dir": root, "max_bytes": 1 << 60}))

    def _prepared(self) -> Space:
        with self._preparing:
            if self._space is None:
                self._folder.create()
                space = Space(self._folder, self.settings.max_bytes or self._default_bound())
                space.start()
                self._space = space
            return self._space

    def _default_bound(self) -> int:
        volume = os.statvfs(self._folder.path)
        bound = int((volume.f_bavail * volume.f_frsize + self._used_bytes()) * _DEFAULT_SHARE)
        logger.info(
            "The fs tier in %s has no max_bytes, and takes %s: half the space that others leave.",
            self.settings.root_dir,
            format_size(bound),
        )
        return bound

    def host_bytes(self) -> int:
        if not (self.settings.writes and self._folder.is_in_memory()):
            return 0
        volume = self._volume_bytes()
        return min(self.settings.max_bytes or int(volume * _DEFAULT_SHARE), volume)

    def _volume_bytes(self) -> int:
        nearest = next(path for path in self._folder.path.parents if os.path.exists(path))
        return shutil.disk_usage(nearest).total or sys.maxsize  # ramfs has no size.

    def obstacle(self) -> str | None:
        root, bound = self.settings.root_dir, self.settings.max_bytes
        if not self.settings.writes:
            if os.path.isdir(self._folder.path.parent):
                return None
            return f"It is read-only, and there is no folder {root!r}. Mount it, or fix root_dir."
        if bound and bound > (volume := self._volume_bytes()):
            return (
                f"max_bytes is {format_size(bound)}, but the file system of {root!r} has only "
                f"{format_size(volume)}, and would fill up. Lower max_bytes, or mount the volume."
            )
        return None

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        expired = self._take_expired(keys)
        return [key not in expired and os.access(self._folder.record(key), os.F_OK) for key in keys]

    def _take_expired(self, keys: Sequence[bytes]) -> set[bytes]:
        """They are deleted at once, since a file that is there can't be written anew."""
        expired: set[bytes] = set()
        if ttl_s := self.settings.ttl_s:
            for key in keys:
                with unless_gone():
                    if os.lstat(self._folder.record(key)).st_mtime < time.time() - ttl_s:
                        expired.add(key)
        if expired and self.settings.writes:
            self.delete(list(expired))
        return expired

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        self._take_expired([record.key for record in records])
        # Last first, so that a prefix is not older than its tail where we may only set "now".
        return [_touch(self._folder.record(r.key), r.used_ns) for r in reversed(records)][::-1]

    def read(self, records: Sequence[Record]) -> list[int | None]:
        return [self._files.read(self._folder.record(r.key), r, to_end=True) for r in records]

    def read_start(self, record: Record, size: int) -> bool:
        return self._files.read(self._folder.record(record.key), record, to_end=False) is not None

    def write(self, records: Sequence[Record]) -> int:
        space = self._prepared()
        refused = (n for n, record in enumerate(records) if not self._write(space, record))
        return next(refused, len(records))

    def _write(self, space: Space, record: Record) -> bool:
        size, age = footprint(record.size), Age(record.used_ns, record.key)
        for _ in range(_TRIES):
            try:
                with space.claim(size, age) as path:
                    if path is not None:
                        space.publish(path, record.key, self._files.write(path, record))
                    return path is not None
            except OSError as error:
                if error.errno in GONE:  # Someone has emptied the folder.
                    self._folder.create()
                elif error.errno not in _FULL or next(self.scan(), None) is None:
                    raise  # With nothing of ours to evict, the operator must hear of it.
                elif not space.make_space(size, age, bound=0):
                    break
        return False

    def delete(self, keys: Sequence[bytes]) -> None:
        with unless_gone(), LedgerLock(self._folder) as lock:  # No folder, so no record either.
            for key in keys:
                remove(self._folder, lock.ledger, key)
                lock.give_way()

    def scan(self) -> Iterator[Listing]:
        for shard in range(SHARDS):
            for key, status in self._folder.records_in(shard):
                yield Listing(key, status.st_size, status.st_mtime_ns)

    def usage(self) -> tuple[int, int]:
        return self._used_bytes(), self._prepared().max_bytes

    def _used_bytes(self) -> int:
        with LedgerLock(self._folder) as lock:
            return sum(used for used in lock.ledger.used if used != UNKNOWN)

    def close(self) -> None:
        if self._space is not None:
            self._space.close()


def _touch(path: str, used_ns: int) -> bool:
    with unless_gone():
        try:
            os.utime(path, ns=(used_ns, used_ns))
        except PermissionError:  # Only a file's owner may choose its time.
            os.utime(path)
        return True
    return False
