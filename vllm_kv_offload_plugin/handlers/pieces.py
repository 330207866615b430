"""Turns copies into lists of addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache.frames import within_frames
from .handler import Copy
from .pages import DevicePages
from .pool import HostPool


class Pieces(NamedTuple):
    """Stretches that are contiguous both on the device and on the host."""

    device: NDArray[np.int64]
    host: NDArray[np.int64]
    sizes: NDArray[np.int64]

    def oriented(
        self, to_device: bool
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """(targets, sources, sizes)"""
        if to_device:
            return self.device, self.host, self.sizes
        return self.host, self.device, self.sizes

    def merged(self) -> "Pieces":
        device, host, sizes = self
        starts = np.ones(len(sizes), dtype=bool)
        starts[1:] = (np.diff(device) != sizes[:-1]) | (np.diff(host) != sizes[:-1])
        if starts.all():
            return self
        first = np.flatnonzero(starts)
        return Pieces(device[first], host[first], np.add.reduceat(sizes, first))

    def cut_at(self, step: int) -> "Pieces":
        """Cut wherever `host` reaches a multiple of `step`."""
        device, host, sizes = self
        counts = (host + sizes - 1) // step - host // step + 1
        if counts.max(initial=1) == 1:
            return self
        piece = np.repeat(np.arange(len(sizes)), counts)
        number = (host // step + counts - counts.cumsum())[piece] + np.arange(len(piece))
        start = np.maximum(host[piece], number * step)
        stop = np.minimum((host + sizes)[piece], (number + 1) * step)
        return Pieces((device - host)[piece] + start, start, stop - start)

    def in_pool_at(self, address: int) -> "Pieces":
        """Turn offsets in the pool into addresses."""
        return self._replace(host=self.host + address)


class PieceMap:
    def __init__(self, pages: DevicePages, pool: HostPool, range_bytes: int | None = None) -> None:
        """No piece crosses a multiple of `range_bytes` in the pool."""
        self._pool_address = pool.address
        self._frame_bytes = pool.frame_bytes
        self._block_frames = pool.block_frames
        self._range_bytes = range_bytes
        self.templates = [self._template(pages, group) for group in range(len(pages.regions))]

    def _template(self, pages: DevicePages, group: int) -> NDArray[np.int64]:
        """One block's pieces, in rows: address, block stride, frame, offset in frame, size."""
        pieces, filled = [], 0
        for region in pages.regions[group]:
            address, place = region.data_ptr(), range(filled, filled := filled + region.shape[1])
            for frame, offset, size in within_frames([place], self._frame_bytes):
                pieces.append((address, region.stride(0), frame, offset, size))
                address += size
        return np.array(pieces, dtype=np.int64).reshape(-1, 5).T

    def pieces(self, copies: Sequence[Copy]) -> Pieces:
        parts = [self._unmerged(copy) for copy in copies]
        pieces = Pieces(*(np.concatenate(column) for column in zip(*parts, strict=True))).merged()
        if self._range_bytes:
            pieces = pieces.cut_at(self._range_bytes)
        return pieces.in_pool_at(self._pool_address)

    def _unmerged(self, copy: Copy) -> Pieces:
        address, stride, frame, offset, size = self.templates[copy.group]
        blocks = np.asarray(copy.block_ids, dtype=np.int64)[:, None]
        frames = np.asarray(copy.frames, dtype=np.int64).reshape(-1, self._block_frames[copy.group])
        return Pieces(
            (address + blocks * stride).ravel(),
            (frames[:, frame] * self._frame_bytes + offset).ravel(),
            np.tile(size, len(blocks)),
        )
