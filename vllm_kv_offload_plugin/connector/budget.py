"""Divides `cpu_bytes_to_use` among a replica's workers, and checks that the host has it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..cache.groups import KVLayout
from ..cache.host_cache import frames_to_resume
from ..config import ConfigError
from ..sizes import format_size

_GOOD_FILL = 0.97
_MOST_FRAMES_IN_SMALLEST_BLOCK = 64


@dataclass(frozen=True)
class PoolPlan:
    """Frame `n` means the same block in every worker's pool. Only its size differs."""

    frame_count: int
    block_frames: tuple[int, ...]
    frame_bytes: tuple[int, ...]
    """For each pool."""


def plan_pools(budget: int, block_bytes: Sequence[Sequence[int]], layout: KVLayout) -> PoolPlan:
    """`block_bytes` has a row for each pool, with the size of each group's block there."""
    block_frames, frame_bytes = _choose_frames(block_bytes)
    needed = max(frames_to_resume(layout, block_frames, 1), *block_frames) * sum(frame_bytes)
    if budget < needed:
        raise ConfigError(
            f"cpu_bytes_to_use is {format_size(budget)}, too small for one chunk of "
            f"{layout.chunk_tokens} tokens over all groups and ranks. Raise it to at least "
            f"{needed} bytes ({format_size(needed)}); a useful pool exceeds the device's cache."
        )
    return PoolPlan(budget // sum(frame_bytes), block_frames, frame_bytes)


def _choose_frames(block_bytes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The largest frames that every group's blocks fill well."""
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


def check_host_memory(share: int, ranks: int, replicas: int) -> None:
    """`share` is what this replica's `ranks` on this host take together."""
    limit, whose = memory_limit()
    if share * replicas > limit:
        raise ConfigError(
            f"cpu_bytes_to_use takes {format_size(share * replicas)} on this host, for {ranks} "
            f"rank(s) in each of {replicas} data-parallel replica(s), but the {whose} has "
            f"{format_size(limit)} of memory. Lower cpu_bytes_to_use, which is for one replica, "
            f"or give the {whose} more memory."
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
