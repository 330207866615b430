"""Memory that each thread uses again and again, since fresh pages are slow."""

import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from .tier import Buffer, whole_pages


class Scratch(threading.local):
    memory: Buffer = np.empty(0, np.uint8)

    def take(self, size: int) -> Buffer:
        """Page-aligned, and this thread's own until its next call."""
        if len(self.memory) < size:
            pages = mmap.mmap(-1, whole_pages(size), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self.memory = np.frombuffer(pages, dtype=np.uint8)
        return self.memory[:size]

    def take_each(self, sizes: Sequence[int]) -> list[Buffer]:
        starts = list(accumulate(map(whole_pages, sizes), initial=0))
        memory = self.take(starts[-1])
        return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]
