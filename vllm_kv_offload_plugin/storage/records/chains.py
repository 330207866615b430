"""Finds the packs that hold a request's chunks.

No pack crosses a multiple of a full pack's length, and mostly one pack reaches from one multiple to
the next. Where prompts fork or grow in between, there is a chain of shorter packs: each begins at
the chunk where the request parts from the pack before.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..format import index
from .mover import Mover, last_present


class Link(NamedTuple):
    """A pack, as one request sees it."""

    key: bytes
    chunks: range
    end: int
    """Where the request parts from it."""


class Chains(Mover):
    def cut(self, start: int, stop: int) -> Iterator[range]:
        """The chunks from `start` to `stop`, cut where full packs end."""
        size = self.catalog.pack_chunks
        for first in range(start - start % size, stop, size) if start < stop else ():
            yield range(max(first, start), min(first + size, stop))

    def own_link(self, group: int, chunks: range) -> Link:
        """The pack that would hold just these chunks of the request."""
        last_id = self.catalog.ids(chunks[-1:])[0]
        return Link(self.catalog.pack_key(group, chunks, last_id), chunks, chunks.stop)

    def full_pack(self, group: int, chunk: int) -> Link | None:
        """The full pack that would hold this chunk. Its name is known without an index."""
        size = self.catalog.pack_chunks
        chunks = range(chunk - chunk % size, chunk - chunk % size + size)
        return self.own_link(group, chunks) if chunks.stop <= self.catalog.chunks else None

    def link_at(self, group: int, chunk: int) -> Link | None:
        """The pack that begins at this chunk, going by its index. It may have been evicted."""
        catalog = self.catalog
        if catalog.pack_chunks == 1:
            return self.full_pack(group, chunk)
        key = catalog.index_key(group, chunk)
        if (ids := index.read(self.tier, key, catalog.pack_chunks)) is None:
            return None
        chunks = range(chunk, chunk + len(ids))
        own = catalog.ids(chunks)
        shared = int(np.logical_and.accumulate((ids[: len(own)] == own).all(axis=1)).sum())
        if not shared:
            self._discard_bad(key)
            return None
        return Link(catalog.pack_key(group, chunks, ids[-1]), chunks, chunk + shared)

    def chain(self, group: int, chunks: range) -> Iterator[Link]:
        """The packs for one stretch of `cut`, for as far as they follow each other."""
        position = chunks.start - chunks.start % self.catalog.pack_chunks
        # A pack may begin just here. What comes before may then be in RAM, or in plain records.
        link = self.link_at(group, chunks.start) if position < chunks.start else None
        while position < chunks.stop and (link := link or self.link_at(group, position)):
            if link.end > chunks.start:
                yield link
            position, link = link.end, None

    def held_end(self, group: int, chunks: range) -> int:
        """How far the tier holds one stretch of `cut`."""
        links, end = list(self.chain(group, chunks)), chunks.start
        present = self.contains([link.key for link in links])
        for link in links[: [*present, False].index(False)]:
            end = link.end
        return min(end, chunks.stop)

    def reach(self, group: int, start: int, stop: int) -> int:
        """Tails are evicted first, so a tier holds a prefix. A hole may show only when read."""
        cuts = list(self.cut(start, stop))
        if not cuts:
            return start
        if (end := self.held_end(group, cuts[0])) < cuts[0].stop:
            return end

        def begun(numbers: list[int]) -> list[bool]:
            return self.contains([self._first_key(group, cuts[n].start) for n in numbers])

        def is_gone(chunks: range) -> bool:
            return self.held_end(group, chunks) == chunks.start

        if not (last := last_present(0, len(cuts) - 1, begun)):
            return end
        if (end := self.held_end(group, cuts[last])) > cuts[last].start:
            return end
        # Its index has outlived the pack, as others may have.
        return self.held_end(group, cuts[bisect_left(cuts, True, 1, last, key=is_gone) - 1])

    def _first_key(self, group: int, chunk: int) -> bytes:
        if self.catalog.pack_chunks == 1:
            return self.own_link(group, range(chunk, chunk + 1)).key
        return self.catalog.index_key(group, chunk)
