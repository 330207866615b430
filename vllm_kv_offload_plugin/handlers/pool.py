"""A worker's share of host RAM."""

import fcntl
import math
import mmap
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch

from ..huge_pages import claim_huge_pages

# Linux 6.11 to 6.13 refuses to pin more than 2 GiB in one call.
SPAN_BYTES = 1 << 30
# No kernel can be launched during a pin call. vLLM's own connector pins as much at a time.
DEFERRED_SPAN_BYTES = 8 << 20
# The checks at start use the pool's last frames, so this much is never deferred.
_START_BYTES = 64 << 20
_CLAIM_BYTES, _MOST_CLAIMING_THREADS = 256 << 20, 16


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

    It is claimed and pinned in spans of bytes, which start on both a page and a frame.
    `deferred_spans` follow while the engine serves, and `start_spans` are the others.
    """

    def __init__(
        self,
        frame_count: int,
        frame_bytes: int,
        block_frames: Sequence[int],
        shared_fd: int | None = None,
        *,
        defers: bool = False,
        has_helpers: bool = False,
    ) -> None:
        """Takes over `shared_fd`, an open `SharedFile` that other workers map too."""
        self.frame_bytes = frame_bytes
        self.block_frames = tuple(block_frames)
        self.size = frame_count * frame_bytes
        self._release = mmap.MADV_DONTNEED
        if has_helpers and shared_fd is None:  # No other worker needs it once this one is done.
            shared_fd, self._release = SharedFile.create().fd, mmap.MADV_REMOVE
        self.fd = shared_fd
        """What another process can map."""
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
        unit = math.lcm(frame_bytes, mmap.PAGESIZE)
        self.pin_bytes = DEFERRED_SPAN_BYTES if defers else SPAN_BYTES
        """The most that one call should pin."""
        self.span_bytes = max(self.pin_bytes // unit, 1) * unit
        spans = [
            range(start, min(start + self.span_bytes, self.size))
            for start in range(0, self.size, self.span_bytes)
        ]
        needed = max(_START_BYTES, max(block_frames) * frame_bytes)
        self.deferred_spans = [s for s in spans if defers and s.stop <= self.size - needed]
        self.start_spans = spans[len(self.deferred_spans) :]

    def populate(self, span: range | None = None, *, cpus: Collection[int] = ()) -> None:
        """Claim the pages of `span` or of `start_spans`, so that a shortage shows early.

        They are placed on the NUMA node of `cpus`. Nobody else may be using them.
        """
        if span is None:
            span = range(self.start_spans[0].start, self.size)
        cpus = cpus or os.sched_getaffinity(0)

        def claim(start: int) -> None:
            os.sched_setaffinity(0, cpus)  # Of this thread alone.
            stop = min(start + _CLAIM_BYTES, span.stop)
            if self.fd is not None:
                claim_huge_pages(self.fd, start, stop)
            self.array[start : stop : mmap.PAGESIZE] = 0

        threads = min(len(cpus), _MOST_CLAIMING_THREADS)
        with ThreadPoolExecutor(threads, "kv-offload-claim") as executor:
            list(executor.map(claim, span[::_CLAIM_BYTES]))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep out the workers that share this pool, for start-up's writes."""
        if self.fd is None:
            yield
            return
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Give the memory back. The addresses stay mapped while anything refers to the pool."""
        with suppress(OSError):  # Pages that a stuck copy keeps pinned can't be dropped.
            self._map.madvise(self._release)
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None
