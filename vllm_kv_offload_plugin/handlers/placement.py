"""Which pages of a pool one worker claims, and on which CPUs."""

import mmap
from collections.abc import Collection
from typing import NamedTuple

from .pool import HostPool


class Placement(NamedTuple):
    """Workers that share a pool each claim a part, side by side, near their own device."""

    cpus: Collection[int] = ()
    position: int = 0
    sharers: int = 1

    def claim_start(self, pool: HostPool) -> None:
        pages = range(pool.start_spans[0].start, pool.size, mmap.PAGESIZE)
        first, stop = (len(pages) * (self.position + n) // self.sharers for n in (0, 1))
        own = pages[first:stop]
        pool.populate(range(own.start, min(own.stop, pool.size)), cpus=self.cpus)

    def deferred_spans(self, pool: HostPool) -> tuple[list[range], list[range]]:
        """Those that this worker claims, and those that others do."""
        others = pool.deferred_spans[:]
        del others[self.position :: self.sharers]
        return pool.deferred_spans[self.position :: self.sharers], others
