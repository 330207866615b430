"""A worker's share of host RAM."""

import fcntl
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch


class SharedFile(NamedTuple):
    """How another process of this host finds an anonymous file.

    The file has no name, so it needs no room in /dev/shm, and no crash can leave it behind.
    """

    pid: int
    fd: int
    inode: int

    @classmethod
    def create(cls) -> "SharedFile":
        fd = os.memfd_create("vllm-kv-offload")
        return cls(os.getpid(), fd, os.fstat(fd).st_ino)

    def open(self) -> int:
        fd = os.open(f"/proc/{self.pid}/fd/{self.fd}", os.O_RDWR)
        if os.fstat(fd).st_ino != self.inode:
            os.close(fd)
            raise OSError(f"process {self.pid} is not the one that made the file")
        return fd


class HostPool:
    """`frames` is a uint8 tensor of shape `[frame count, frame bytes]`, mapped at just that size.

    A block of group `g` fills `block_frames[g]` frames in order, the last maybe in part.
    """

    def __init__(
        self,
        frame_count: int,
        frame_bytes: int,
        block_frames: Sequence[int],
        shared_fd: int | None = None,
    ) -> None:
        """Takes over `shared_fd`, an open `SharedFile` that other workers map too."""
        self.frame_bytes = frame_bytes
        self.block_frames = tuple(block_frames)
        self.size = frame_count * frame_bytes
        self._fd = shared_fd
        if shared_fd is None:
            self._map = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        else:
            os.ftruncate(shared_fd, self.size)
            self._map = mmap.mmap(shared_fd, self.size)
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
            with suppress(OSError):  # Not every kernel takes advice.
                self._map.madvise(advice)
        self.array = np.frombuffer(self._map, dtype=np.uint8)
        self.frames = torch.from_numpy(self.array).view(frame_count, frame_bytes)
        self.address = self.frames.data_ptr()

    def populate(self) -> None:
        """Claim every page now, so that a shortage shows at start and not under load."""
        with self.exclusive():
            self.frames.view(-1)[:: mmap.PAGESIZE].zero_()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep out the workers that share this pool, for start-up's writes."""
        if self._fd is None:
            yield
            return
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Give the memory back. The addresses stay mapped while anything refers to the pool."""
        with suppress(OSError):  # Pages that a stuck copy keeps pinned can't be dropped.
            self._map.madvise(mmap.MADV_DONTNEED)
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
