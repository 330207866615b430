"""Finds the bytes of a record in one worker's pool."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .tier import Buffer, page_aligned
from .work import Part


class PoolBytes:
    def __init__(
        self,
        pool: Buffer,
        frame_bytes: int,
        block_frames: Sequence[int],
        places: Sequence[Sequence[range]],
    ) -> None:
        """`places` has, for each group, the stretches of a block's bytes that records hold."""
        self._pool = pool
        self._frame_bytes = frame_bytes
        self._block_frames = block_frames
        self._stretches = [
            np.array(list(_within_frames(group, frame_bytes)), np.int64).reshape(-1, 3).T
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


def _within_frames(places: Iterable[range], frame_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Cuts stretches of a block where its frames end: (frame, offset in it, length)."""
    for place in places:
        start = place.start
        while start < place.stop:
            frame, offset = divmod(start, frame_bytes)
            length = min(place.stop - start, frame_bytes - offset)
            yield frame, offset, length
            start += length
