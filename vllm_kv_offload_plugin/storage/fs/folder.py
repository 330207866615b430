"""The names and permissions of this plugin's files. No other file is counted or deleted."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ..tier import key_named

FOLDER_NAME = "kv-offload-v1"
SHARDS = 64
GONE = (errno.ENOENT, errno.ESTALE)
"""A network file system gives the second for a file that another host has deleted."""


@contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in GONE:
            raise


class Folder:
    """`root_dir/kv-offload-v1` holds `ledger`, `tmp/`, and the shards `00/` to `3f/`."""

    def __init__(self, root_dir: Path, group_access: bool) -> None:
        self.path = root_dir / FOLDER_NAME
        self.ledger = str(self.path / "ledger")
        self.tmp = str(self.path / "tmp")
        self.shards = [str(self.path / f"{shard:02x}") for shard in range(SHARDS)]
        self._file_mode = 0o660 if group_access else 0o600
        self._folder_mode = 0o2770 if group_access else 0o700

    def create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for folder in (self.path, Path(self.tmp), *map(Path, self.shards)):
            with suppress(FileExistsError):
                folder.mkdir(self._folder_mode)
                folder.chmod(self._folder_mode)  # Whatever the umask.

    def create_file(self, path: str, flags: int) -> int:
        fd = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, self._file_mode)
        if self._file_mode & 0o070:
            with suppress(PermissionError):  # Another member of the group made it.
                os.fchmod(fd, self._file_mode)
        return fd

    def records_in(self, shard: int) -> Iterator[tuple[bytes, os.stat_result]]:
        with unless_gone(), os.scandir(self.shards[shard]) as entries:
            for entry in entries:
                key = entry.name.endswith(".kv") and key_named(entry.name[:-3])
                if key and shard_of(key) == shard and entry.is_file(follow_symlinks=False):
                    with unless_gone():
                        yield key, entry.stat(follow_symlinks=False)

    def changed_ns(self, shard: int) -> int | None:
        """When an entry of the shard last appeared or disappeared."""
        with unless_gone():
            return os.stat(self.shards[shard]).st_mtime_ns
        return None

    def is_in_memory(self) -> bool:
        path = self.path.resolve()
        mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
        deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        return deepest is not None and deepest.fstype in ("tmpfs", "ramfs")

    def record(self, key: bytes) -> str:
        return f"{self.shards[shard_of(key)]}/{key.hex()}.kv"


def shard_of(key: bytes) -> int:
    return key[-1] % SHARDS
