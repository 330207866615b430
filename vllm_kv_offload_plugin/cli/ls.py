"""`kv-offload ls`: what a tier holds for each model."""

import argparse
from datetime import UTC, datetime
from typing import Any

from ..admin.inventory import Inventory, total_bytes
from ..sizes import format_size
from .console import Columns, show
from .tiers import add_arguments, for_each

__all__ = ["EXAMPLES", "add_arguments", "run"]

EXAMPLES = """
  kv-offload ls /mnt/kv
  kv-offload ls valkey://cache:6379 --json
"""
_COLUMNS: Columns = {
    "tier": ("Tier", str),
    "model_id": ("Id", str),
    "model": ("Model", str),
    "records": ("Records", "{:,}".format),
    "bytes": ("Size", format_size),
    "oldest_use": ("Oldest use", str),
    "newest_use": ("Newest use", str),
}


def run(options: argparse.Namespace) -> None:
    show(options, _COLUMNS, [row for rows in for_each(options, _rows) for row in rows])


def _rows(inventory: Inventory) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for model, listings in inventory.records.items():
        times = [listing.used_ns for listing in listings if listing.used_ns is not None]
        rows.append(
            {
                "tier": inventory.name,
                "model_id": model.hex(),
                "model": inventory.labels[model],
                "records": len(listings),
                "bytes": total_bytes(listings),
                "oldest_use": _date(min(times)) if times else None,
                "newest_use": _date(max(times)) if times else None,
            }
        )
    return sorted(rows, key=lambda row: -row["bytes"])


def _date(nanoseconds: int) -> str:
    return datetime.fromtimestamp(nanoseconds // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
