"""Says in a sentence which of a plan's sizes to buy."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..sizes import format_size
from .trace import Trace

Row = Mapping[str, Any]

# Shares of the prompt tokens: what is worth having a connector or a disk for, and more RAM.
_LEAST_GAIN, _LEAST_STEP = 0.02, 0.01
_DAY_S = 86_400
# What SSDs for servers are commonly rated for.
_DRIVE_WRITES_A_DAY = 1


def recommend(
    rows: Sequence[Row],
    device_alone: float,
    trace: Trace,
    disk_bytes: int | None,
    prefill_rate: int | None,
) -> Iterator[str]:
    """`device_alone` is the hit ratio without offloading, and `prefill_rate` in tokens a second."""
    without_disk = max(row["hit_ratio"] for row in rows)
    with_disk = max(row.get("hit_ratio_with_disk", 0) for row in rows)
    needs_disk = with_disk >= max(without_disk, device_alone) + _LEAST_GAIN
    field, best = ("hit_ratio_with_disk", with_disk) if needs_disk else ("hit_ratio", without_disk)
    if best < device_alone + _LEAST_GAIN:
        yield (
            f"You don't need offloading at these sizes: {device_alone:.1%} hits without it, and "
            f"at most {max(best, device_alone):.1%} with it."
        )
        return
    by_size = sorted(rows, key=lambda row: row["blocks"])
    row = next(row for row in by_size if row[field] >= best - _LEAST_STEP)
    size = format_size(row["bytes"]) if "bytes" in row else f"{row['blocks']:,} blocks"
    disk_bytes = disk_bytes if needs_disk else None
    disk = f" and {format_size(disk_bytes)} of disk" if disk_bytes else ""
    more = "Try more RAM too." if row is by_size[-1] else "More RAM gains under a point."
    yield (
        f"Use {size} of RAM{disk}: {row[field]:.1%} hits, against {device_alone:.1%} without "
        f"offloading. {more}"
    )
    if (agents := row.get("conversations")) and not disk_bytes:
        yield f"About {agents:,} agents can work at once. Beyond that, new conversations are held."
    days = trace.seconds / _DAY_S
    if prefill_rate and days:
        tokens = (row[field] - device_alone) * trace.prompt_tokens
        yield f"That saves {tokens / prefill_rate / 3600 / days:,.1f} hours of prefill a day."
    if disk_bytes and days:
        yield from _wear(
            (1 - row[field]) * trace.prompt_tokens / trace.block_tokens / days, row, disk_bytes
        )
    if "bytes" in row:
        yield f"--kv-transfer-config '{json.dumps(_config(row['bytes'], disk_bytes))}'"


def _wear(blocks_a_day: float, row: Row, disk_bytes: int) -> Iterator[str]:
    """Every block that misses is written."""
    written = blocks_a_day * row["bytes"] / max(row["blocks"], 1)
    if written > _DRIVE_WRITES_A_DAY * disk_bytes:
        yield (
            f"It writes {format_size(written)} a day, or {written / disk_bytes:,.1f} times the "
            "disk. If your SSD is rated for less, set the tier's max_write_bytes_per_day."
        )


def _config(ram_bytes: int, disk_bytes: int | None) -> dict[str, Any]:
    settings: dict[str, Any] = {"cpu_bytes_to_use": format_size(ram_bytes)}
    if disk_bytes:
        tier = {"type": "fs", "root_dir": "/mnt/kv", "max_bytes": format_size(disk_bytes)}
        settings["secondary_tiers"] = [tier]
    return {
        "kv_connector": "KVOffloadConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": settings,
    }
