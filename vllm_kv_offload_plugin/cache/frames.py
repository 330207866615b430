"""The byte budget, handed out in equal frames.

A block of any group takes a whole number of frames, which need not be neighbours. So groups
with unequal pages share one pool, with no fixed split and nothing lost to fragmentation.
"""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Frames: TypeAlias = "array[int]"
FRAME_NUMBER_BYTES = 4

_GOOD_FILL = 0.97
_MOST_FRAMES_IN_SMALLEST_BLOCK = 64


def choose_frames(block_bytes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The largest frames that every group's blocks fill well: frames a block, and their sizes."""
    totals = [sum(column) for column in zip(*block_bytes, strict=True)]
    best_fill, best = 0.0, None
    for parts in range(1, _MOST_FRAMES_IN_SMALLEST_BLOCK + 1):
        block_frames = tuple(round(total * parts / min(totals)) for total in totals)
        frame_bytes = tuple(
            _aligned(max(math.ceil(s / n) for s, n in zip(sizes, block_frames, strict=True)))
            for sizes in block_bytes
        )
        fill = min(t / n for t, n in zip(totals, block_frames, strict=True)) / sum(frame_bytes)
        if fill > best_fill * 1.02 or fill >= _GOOD_FILL:
            best_fill, best = fill, (block_frames, frame_bytes)
        if fill >= _GOOD_FILL:
            break
    assert best is not None
    return best


def _aligned(size: int) -> int:
    """Round up to a page where that is cheap, and to a vector load's width elsewhere."""
    paged = math.ceil(size / 4096) * 4096
    return paged if paged <= size * 1.01 else math.ceil(size / 16) * 16


def within_frames(places: Iterable[range], frame_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Cuts stretches of a block where its frames end: (frame, offset in it, length)."""
    for place in places:
        start = place.start
        while start < place.stop:
            frame, offset = divmod(start, frame_bytes)
            length = min(place.stop - start, frame_bytes - offset)
            yield frame, offset, length
            start += length


def no_frames() -> Frames:
    return array("i")


def _indices(frames: Frames) -> NDArray[np.intp]:
    """numpy would convert them anew for each use as an index."""
    return np.frombuffer(frames, dtype=np.int32).astype(np.intp)


def _packed(indices: NDArray[np.integer]) -> bytes:
    return indices.astype(np.int32).tobytes()


class FramePool:
    """Free frames, and holds that keep a frame from being reused while a copy touches it.

    A held frame may be freed. It then waits, as an orphan, for its last hold to end.
    """

    def __init__(self, size: int, reserve: int = 0) -> None:
        """Only slots in transit may have the last `reserve` free frames."""
        self.size, self.reserve, self.total = size, reserve, size - reserve
        self._free = array("i", np.arange(size, dtype=np.int32).tobytes())
        self._holds = np.zeros(size, dtype=np.int32)
        self._orphaned = np.zeros(size, dtype=bool)
        self._holders = 0
        self._kept_free = reserve

    @property
    def free_count(self) -> int:
        """For the cache. Negative while stuck copies hold a part of the reserve."""
        return len(self._free) - self._kept_free

    def take_for_transit(self, count: int) -> "Frames | None":
        if count > min(self._kept_free, len(self._free)):
            return None
        self._kept_free -= count
        return self.take(count)

    def free_from_transit(self, frames: Frames) -> None:
        self._kept_free += len(frames)
        self.free(frames)

    def take(self, count: int) -> Frames:
        first = len(self._free) - count
        assert first >= 0
        frames = self._free[first:]
        del self._free[first:]
        return frames

    def free(self, frames: Frames) -> None:
        if not self._holders:
            self._free.extend(frames)
            return
        indices = _indices(frames)
        held = self._holds[indices] > 0
        self._orphaned[indices[held]] = True
        self._free.frombytes(_packed(indices[~held]))

    def hold(self, frames: Frames) -> None:
        self._holds[_indices(frames)] += 1
        self._holders += 1

    def release(self, frames: Frames) -> None:
        indices = _indices(frames)
        self._holds[indices] -= 1
        self._holders -= 1
        orphans = indices[self._orphaned[indices]]
        if len(orphans):
            orphans = orphans[self._holds[orphans] == 0]
            self._orphaned[orphans] = False
            self._free.frombytes(_packed(orphans))

    def free_all_but(self, kept: Iterable[Frames]) -> None:
        unowned = np.ones(self.size, dtype=bool)
        for frames in kept:
            unowned[_indices(frames)] = False
        self._orphaned = unowned & (self._holds > 0)
        free = np.flatnonzero(unowned & ~self._orphaned)
        self._free = array("i", _packed(free))
