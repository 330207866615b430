"""Divides `cpu_bytes_to_use` among a replica's workers, and checks that the host has it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..cache.frames import choose_frames
from ..cache.groups import KVGroup, KVLayout
from ..cache.host_cache import frames_to_resume
from ..config import ConfigError, Settings
from ..sizes import format_size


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


def check_host_memory(share: int, ranks: int, replicas: int, tier_bytes: int = 0) -> None:
    """`share` is what this replica's `ranks` on this host take together."""
    limit, whose = memory_limit()
    if share * replicas > limit:
        raise ConfigError(
            f"cpu_bytes_to_use takes {format_size(share * replicas)} on this host, for {ranks} "
            f"rank(s) in each of {replicas} data-parallel replica(s), but the {whose} has "
            f"{format_size(limit)} of memory. Lower cpu_bytes_to_use, which is for one replica, "
            f"or give the {whose} more memory."
        )
    if share * replicas + tier_bytes > limit:
        raise ConfigError(
            f"cpu_bytes_to_use takes {format_size(share * replicas)} on this host, and fs tiers on "
            f"tmpfs up to {format_size(tier_bytes)} more, but the {whose} has {format_size(limit)} "
            "of memory. Lower cpu_bytes_to_use or those tiers' max_bytes."
        )


def memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """The lowest of the host's memory and the limits of this process's control groups."""
    limit, whose = psutil.virtual_memory().total, "host"
    for file in _cgroup_limit_files(root):
        try:
            value = int(file.read_text())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if value < limit:
            limit, whose = value, "container"
    return limit, whose


def _cgroup_limit_files(root: Path) -> list[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    files = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        files += [mount / folder / name for folder in (group, *group.parents)]
    return files
