"""Finds the bytes of a record in one worker's pool."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...cache.frames import within_frames
from ..tier import Buffer, page_aligned
from ..work import Part

Places = Sequence[Sequence[range]]
"""For each group, the stretches of a block's bytes that records hold, in their order there."""


class PoolBytes:
    def __init__(
        self, pool: Buffer, frame_bytes: int, block_frames: Sequence[int], places: Places
    ) -> None:
        self.arguments = frame_bytes, block_frames, places
        """What makes the same for another mapping of the pool."""
        self._pool = pool
        self._frame_bytes = frame_bytes
        self._block_frames = block_frames
        self._stretches = [
            np.array(list(within_frames(group, frame_bytes)), np.int64).reshape(-1, 3).T
            for group in places
        ]
        self.block_bytes = [sum(map(len, group)) for group in places]

    def rest_of(self, part: Part, done: int) -> Part:
        """The part without its first blocks."""
        frames = part.frames[done * self._block_frames[part.group] :]
        return part._replace(blocks=part.blocks[done:], frames=frames)

    def of(self, part: Part, blocks: range) -> list[Buffer]:
        """The fewest buffers for these blocks. Those outside the part get scratch memory."""
        size, count = self.block_bytes[part.group], self._block_frames[part.group]
        start, stop = max(blocks.start, part.blocks.start), min(blocks.stop, part.blocks.stop)
        own = part.frames[(start - part.blocks.start) * count : (stop - part.blocks.start) * count]
        frame, within, length = self._stretches[part.group]
        starts = np.array(own, np.int64).reshape(-1, count)[:, frame] * self._frame_bytes + within
        starts, ends = starts.ravel(), (starts + length).ravel()
        is_gap = starts[1:] != ends[:-1]
        spans = zip(
            [starts[0], *starts[1:][is_gap].tolist()],
            [*ends[:-1][is_gap].tolist(), ends[-1]],
            strict=True,
        )
        buffers = [self._pool[begin:end] for begin, end in spans]
        if before := start - blocks.start:
            buffers.insert(0, page_aligned(before * size))
        if after := blocks.stop - stop:
            buffers.append(page_aligned(after * size))
        return buffers

    def to_fill(self, part: Part, blocks: range) -> list[Buffer]:
        """The buffers to read these blocks into. Pass them to `keep` once they are verified."""
        return self.of(part, blocks)

    def keep(self, part: Part, blocks: range, buffers: Sequence[Buffer]) -> None:
        """`blocks` are the first of those that `to_fill` was asked for."""


class GatheredBytes(PoolBytes):
    """For records that hold many small stretches of a block, such as one KV head's.

    They pass through memory of their own. numpy moves the stretches without the GIL.
    """

    def __init__(
        self, pool: Buffer, frame_bytes: int, block_frames: Sequence[int], places: Places
    ) -> None:
        super().__init__(pool, frame_bytes, block_frames, [()] * len(places))
        self.arguments = frame_bytes, block_frames, places
        self.block_bytes = [sum(map(len, group)) for group in places]
        edges = [edge for group in places for p in group for edge in (p.start, p.stop)]
        row_bytes = math.gcd(frame_bytes, *edges)
        self._rows = pool.view(np.dtype((np.void, row_bytes)))
        self._frame_rows = frame_bytes // row_bytes
        starts = [[at for p in group for at in p[::row_bytes]] for group in places]
        self._places = [
            np.divmod(np.array(group, np.int64) // row_bytes, self._frame_rows) for group in starts
        ]

    def _rows_of(self, part: Part, blocks: range) -> NDArray[np.int64]:
        count, first = self._block_frames[part.group], part.blocks.start
        own = part.frames[(blocks.start - first) * count : (blocks.stop - first) * count]
        frame, within = self._places[part.group]
        rows = np.array(own, np.int64).reshape(-1, count)[:, frame] * self._frame_rows + within
        return np.ravel(rows)

    def of(self, part: Part, blocks: range) -> list[Buffer]:
        (buffer,) = self.to_fill(part, blocks)
        # Any other mode would go through yet another buffer.
        np.take(self._rows, self._rows_of(part, blocks), 0, buffer.view(self._rows.dtype), "clip")
        return [buffer]

    def to_fill(self, part: Part, blocks: range) -> list[Buffer]:
        return [page_aligned(len(blocks) * self.block_bytes[part.group])]

    def keep(self, part: Part, blocks: range, buffers: Sequence[Buffer]) -> None:
        own = range(max(blocks.start, part.blocks.start), min(blocks.stop, part.blocks.stop))
        if own:
            size = self.block_bytes[part.group]
            content = buffers[0][(own.start - blocks.start) * size :][: len(own) * size]
            self._rows[self._rows_of(part, own)] = content.view(self._rows.dtype)
