"""Times the kernel against the driver at start, since the crossover differs between GPUs."""

from collections.abc import Callable

import numpy as np
import torch
from triton import knobs

from ...logs import logger
from ...sizes import format_size
from ..pieces import PieceMap, Pieces
from ..pool import HostPool
from .gather_kernel import WORD_BYTES

# The driver's cost for each piece matters only below this. On an H100 it does up to 24 KiB.
_LARGE_PIECE_BYTES = 256 << 10
# Enough that a launch's fixed cost does not decide it.
_TRIAL_BYTES = 64 << 20
_TRIAL_PIECES = 8192
_TRIAL_ROUNDS = 3
# The kernel takes multiprocessors from the model, so it has to be clearly faster.
_KERNEL_GAIN = 1.1

Move = Callable[[Pieces | None, Pieces | None], float]
"""Copies some pieces by the kernel and some by the driver, and returns the seconds."""


def choose_gathered_groups(
    piece_map: PieceMap, device: torch.device, pool: HostPool, move: Move
) -> set[int]:
    """The groups whose pieces the kernel can copy, and copies faster."""
    piece_bytes = {
        group: int(size.mean()) // WORD_BYTES * WORD_BYTES
        for group, (address, stride, _, offset, size) in enumerate(piece_map.templates)
        if len(size)
        and size.mean() < _LARGE_PIECE_BYTES
        and not ((address | stride | offset | size | pool.frame_bytes) % WORD_BYTES).any()
    }
    with pool.exclusive(), knobs.runtime.scope():
        # By now vLLM takes any compilation for one during inference, and warns or raises.
        knobs.runtime.jit_post_compile_hook = None
        wins = {size: _kernel_wins(size, device, pool, move) for size in set(piece_bytes.values())}
    return {group for group, size in piece_bytes.items() if wins[size]}


def _kernel_wins(piece_bytes: int, device: torch.device, pool: HostPool, move: Move) -> bool:
    first = max(pool.start_spans[0].start, pool.size - _TRIAL_BYTES) // WORD_BYTES * WORD_BYTES
    count = min((pool.size - first) // piece_bytes, _TRIAL_PIECES)
    scratch = torch.zeros(count * piece_bytes, dtype=torch.uint8, device=device)
    # In opposite orders, or the driver might merge them.
    offsets = np.arange(count, dtype=np.int64) * piece_bytes
    pieces = Pieces(
        scratch.data_ptr() + offsets, first + offsets[::-1], np.full(count, piece_bytes)
    )
    pieces = pieces.cut_at(pool.pin_bytes).in_pool_at(pool.address)
    kernel_s, driver_s = (
        min(move(*ways) for _ in range(_TRIAL_ROUNDS)) for ways in ((pieces, None), (None, pieces))
    )
    logger.info(
        "KV pieces of %s move at %.1f GB/s by kernel, and at %.1f by the driver.",
        format_size(piece_bytes),
        *(len(scratch) / seconds / 1e9 for seconds in (kernel_s, driver_s)),
    )
    return kernel_s * _KERNEL_GAIN < driver_s
