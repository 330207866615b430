"""Turns copies into lists of addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class PieceMap:
    def __init__(self, pages: DevicePages, pool: HostPool, range_bytes: int | None = None) -> None:
        """No piece crosses a multiple of `range_bytes`, a multiple of a frame, in the pool."""
        self._pool_address = pool.address
        self._frame_bytes = pool.frame_bytes
        self._block_frames = pool.block_frames
        self._range_bytes = range_bytes
        self.templates = [self._template(pages, group) for group in range(len(pages.regions))]

    def _template(self, pages: DevicePages, group: int) -> NDArray[np.int64]:
        """One block's pieces, in rows: address, block stride, frame, offset in frame, size."""
        pieces = []
        filled = 0
        for region in pages.regions[group]:
            done = 0
            while done < region.shape[1]:
                frame, offset = divmod(filled + done, self._frame_bytes)
                size = min(region.shape[1] - done, self._frame_bytes - offset)
                pieces.append((region.data_ptr() + done, region.stride(0), frame, offset, size))
                done += size
            filled += done
        return np.array(pieces, dtype=np.int64).reshape(-1, 5).T

    def pieces(self, copies: Sequence[Copy]) -> Pieces:
        parts = [self._unmerged(copy) for copy in copies]
        device, host, sizes = (np.concatenate(column) for column in zip(*parts, strict=True))
        starts = np.ones(len(sizes), dtype=bool)
        starts[1:] = (np.diff(device) != sizes[:-1]) | (np.diff(host) != sizes[:-1])
        if self._range_bytes:
            starts |= host % self._range_bytes == 0
        if not starts.all():
            first = np.flatnonzero(starts)
            device, host, sizes = device[first], host[first], np.add.reduceat(sizes, first)
        return Pieces(device, host + self._pool_address, sizes)

    def _unmerged(self, copy: Copy) -> Pieces:
        address, stride, frame, offset, size = self.templates[copy.group]
        blocks = np.asarray(copy.block_ids, dtype=np.int64)[:, None]
        frames = np.asarray(copy.frames, dtype=np.int64).reshape(-1, self._block_frames[copy.group])
        return Pieces(
            (address + blocks * stride).ravel(),
            (frames[:, frame] * self._frame_bytes + offset).ravel(),
            np.tile(size, len(blocks)),
        )
