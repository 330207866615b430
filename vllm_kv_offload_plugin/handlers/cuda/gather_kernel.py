"""A Triton kernel that copies many small pieces straight from or to pinned host memory."""

import mmap

import numpy as np
import torch
import triton
import triton.language as tl

from ..pieces import Pieces
from .driver import Driver

WORD_BYTES = 8
# About a dozen multiprocessors fill PCIe 5 on an H100. More would only slow the model.
_PROGRAMS = 12
TILE_WORDS = 1024
_TABLE_ROWS = 1 << 16
_ROW_BYTES = 3 * WORD_BYTES


# With the table's address fixed too, no later launch can need another compilation.
@triton.jit(do_not_specialize=["count"])
def gather(table, count, tile_words: tl.constexpr):  # type: ignore[no-untyped-def]
    """`table` has a row for each piece: target address, source address, words."""
    lanes = tl.arange(0, tile_words)
    for piece in range(tl.program_id(0), count, tl.num_programs(0)):
        row = table + 3 * piece
        target = tl.load(row).to(tl.pointer_type(tl.int64))
        source = tl.load(row + 1).to(tl.pointer_type(tl.int64))
        words = tl.load(row + 2)
        for first in range(0, words, tile_words):
            offsets = first + lanes
            inside = offsets < words
            tl.store(target + offsets, tl.load(source + offsets, mask=inside), mask=inside)


class Gatherer:
    """Launches the kernel for one stream. It allocates only at start, while there is room."""

    capacity = _TABLE_ROWS

    def __init__(self, driver: Driver, device: torch.device) -> None:
        self._driver = driver
        self._table = torch.empty(self.capacity, 3, dtype=torch.int64, device=device)
        memory = mmap.mmap(-1, self.capacity * _ROW_BYTES, flags=mmap.MAP_PRIVATE)
        self._rows = np.frombuffer(memory, dtype=np.int64).reshape(-1, 3)
        driver.pin(self._rows.ctypes.data, self._rows.nbytes)

    def launch(self, pieces: Pieces, stream: int, to_device: bool) -> None:
        """Enqueue up to `capacity` pieces of whole words on `stream`, which is the current one.

        The previous launch must have ended.
        """
        targets, sources, sizes = pieces.oriented(to_device)
        rows = self._rows[: len(sizes)]
        rows[:, 0], rows[:, 1], rows[:, 2] = targets, sources, sizes // WORD_BYTES
        table = np.array([[self._table.data_ptr()], [rows.ctypes.data], [rows.nbytes]])
        self._driver.copy(Pieces(*table), stream, to_device=True)
        gather[(_PROGRAMS,)](self._table, len(rows), tile_words=TILE_WORDS)

    def close(self) -> None:
        self._driver.unpin(self._rows.ctypes.data)
