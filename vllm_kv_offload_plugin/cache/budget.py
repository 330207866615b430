"""Divides `cpu_bytes_to_use` among a replica's workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..config import ConfigError, Settings
from ..sizes import format_size
from .frames import choose_frames
from .groups import KVGroup, KVLayout
from .host_cache import frames_to_resume


@dataclass(frozen=True)
class PoolPlan:
    """Frame `n` means the same block in every worker's pool. Only its size differs."""

    frame_count: int
    block_frames: tuple[int, ...]
    frame_bytes: tuple[int, ...]
    """For each pool."""


def chosen_chunk_tokens(groups: Sequence[KVGroup], settings: Settings) -> int:
    blocks = math.lcm(*(group.block_tokens for group in groups))
    if settings.block_size is None:
        return blocks * (settings.blocks_per_chunk or 1)
    if settings.block_size % blocks:
        raise ConfigError(
            f"block_size {settings.block_size} is not a whole number of this model's blocks. "
            f"Use a multiple of {blocks}, or set blocks_per_chunk instead."
        )
    return settings.block_size


def plan_pools(budget: int, block_bytes: Sequence[Sequence[int]], layout: KVLayout) -> PoolPlan:
    """`block_bytes` has a row for each pool, with the size of each group's block there."""
    block_frames, frame_bytes = choose_frames(block_bytes)
    needed = max(frames_to_resume(layout, block_frames, 1), *block_frames) * sum(frame_bytes)
    if budget < needed:
        raise ConfigError(
            f"cpu_bytes_to_use is {format_size(budget)}, too small for one chunk of "
            f"{layout.chunk_tokens} tokens over all groups and ranks. Raise it to at least "
            f"{needed} bytes ({format_size(needed)}); a useful pool exceeds the device's cache."
        )
    return PoolPlan(budget // sum(frame_bytes), block_frames, frame_bytes)
