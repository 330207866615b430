"""`kv-offload prune`: trims a tier by size, age or model."""

import argparse
import json
import re
import time
from functools import partial
from typing import Any

from ..errors import UsageError
from ..sizes import format_size
from ..storage.format.catalog import DEPTH_IN_KEY
from ..storage.format.labels import label_keys
from ..storage.tier import Listing
from . import console, inventory
from .console import Columns, progress, table, typed

EXAMPLES = """
  kv-offload prune /mnt/kv --older-than 7d --dry-run
  kv-offload prune /mnt/kv --max-bytes 500GiB
  kv-offload prune s3://bucket/kv-offload --model 9c1185a5c5e9fc54
"""
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
# Engines wait for the lock that a deletion holds.
_BATCH_RECORDS = 128


def _parse_age(text: str) -> float:
    match = re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?) ?([{''.join(_UNIT_S)}])", text.strip().lower())
    if not match or "M" in text:  # It may stand for months.
        raise ValueError(
            f"{text!r} is not an age. Give a number and s, m (minutes), h, d or w, as in 7d"
        )
    return float(match[1]) * _UNIT_S[match[2]]


def _parse_bound(text: str) -> int:
    return 0 if text.strip() == "0" else console.size(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inventory.add_arguments(parser)
    add = parser.add_argument
    add("--max-bytes", type=typed(_parse_bound), help="keep only this much, the most recently used")
    add("--older-than", type=typed(_parse_age), help="delete what has not been used for this long")
    add("--dry-run", action="store_true", help="only say what would be deleted")


def run(options: argparse.Namespace) -> None:
    if options.max_bytes is None and options.older_than is None and not options.model:
        raise UsageError("Say what to delete, with --max-bytes, --older-than or --model.")
    rows = inventory.for_each_tier(options, partial(_prune, options), deletes=True)
    columns: Columns = {
        "tier": ("Tier", str),
        "deleted_records": ("Would delete" if options.dry_run else "Deleted", "{:,}".format),
        "deleted_bytes": ("Size", format_size),
        "kept_records": ("Kept", "{:,}".format),
        "kept_bytes": ("Size", format_size),
    }
    print(json.dumps(rows, indent=2) if options.json else table(columns, rows))


def _prune(options: argparse.Namespace, found: inventory.Inventory) -> dict[str, Any]:
    listings = found.all_records
    if options.max_bytes is None and options.older_than is None:
        victims = listings
    else:
        victims = _oldest(options, found)
    keys = [] if options.dry_run else [listing.key for listing in victims]
    for first in progress(range(0, len(keys), _BATCH_RECORDS), desc="Deleting", unit=" batches"):
        found.tier.delete(keys[first : first + _BATCH_RECORDS])
    size = sum(listing.size for listing in victims)
    return {
        "tier": found.name,
        "dry_run": options.dry_run,
        "deleted_records": len(victims),
        "deleted_bytes": size,
        "kept_records": len(listings) - len(victims),
        "kept_bytes": sum(listing.size for listing in listings) - size,
    }


def _oldest(options: argparse.Namespace, found: inventory.Inventory) -> list[Listing]:
    """Tails are older than their prefixes, and a model's label goes with its last record."""
    dated: list[tuple[int, bool, Listing]] = []
    period_ns = found.tier.use_period_s * 10**9 or 1
    for model, listings in found.records.items():
        times = [listing.used_ns for listing in listings if listing.key not in label_keys(model)]
        if None in times:
            raise UsageError(
                f"Tier {found.name} keeps no times of use. Prune it by --model alone, or lower "
                "the server's own bound."
            )
        newest = max(filter(None, times), default=0)
        for listing in listings:
            is_label = listing.key in label_keys(model)
            used_ns = newest if is_label else listing.used_ns or 0
            # Within a period a head may look older than its tail, so all count from its end.
            dated.append((used_ns - used_ns % period_ns + period_ns - 1, is_label, listing))
    cutoff = -1 if options.older_than is None else time.time_ns() - options.older_than * 1e9
    size, victims = sum(listing.size for _, _, listing in dated), []
    dated.sort(key=lambda item: item[2].key[DEPTH_IN_KEY], reverse=True)  # For equal times.
    for used_ns, _, listing in sorted(dated, key=lambda item: item[:2]):
        if used_ns >= cutoff and (options.max_bytes is None or size <= options.max_bytes):
            break
        victims.append(listing)
        size -= listing.size
    return victims
