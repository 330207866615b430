"""A Triton kernel that loads many small pieces straight from pinned host memory."""

import numpy as np
import torch
import triton
import triton.language as tl

from .pieces import Pieces

WORD_BYTES = 8
# About a dozen multiprocessors fill PCIe 5 on an H100. More would only slow the model.
_PROGRAMS = 12
TILE_WORDS = 1024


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


def launch(pieces: Pieces, device: torch.device) -> None:
    """Enqueue on the current stream. Addresses and sizes are multiples of `WORD_BYTES`."""
    rows = np.stack([pieces.device, pieces.host, pieces.sizes // WORD_BYTES], axis=1)
    gather[(_PROGRAMS,)](torch.from_numpy(rows).to(device), len(rows), tile_words=TILE_WORDS)
