"""Memory that each thread uses again and again, since fresh pages are slow."""

import mmap
import threading
from contextlib import suppress

import numpy as np

from .tier import PAGE_BYTES, Buffer


class Scratch(threading.local):
    _memory: Buffer = np.empty(0, np.uint8)

    def take(self, size: int) -> Buffer:
        """Page-aligned, and this thread's own until its next call."""
        if len(self._memory) < size:
            pages = mmap.mmap(-1, whole_pages(size), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._memory = np.frombuffer(pages, dtype=np.uint8)
        return self._memory[:size]


def whole_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES
