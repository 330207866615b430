"""Checks that the host, or the container, has the memory that the settings ask for."""

from pathlib import Path

import psutil

from ..config import ConfigError
from ..sizes import format_size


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
