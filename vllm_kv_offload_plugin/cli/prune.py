"""`kv-offload prune`: trims a tier by size, age or model."""

import argparse
from functools import partial
from typing import Any

from ..admin.inventory import Inventory, total_bytes
from ..admin.prune import choose_victims
from ..errors import UsageError
from ..sizes import format_size
from . import tiers
from .console import Columns, age, show, size, typed

EXAMPLES = """
  kv-offload prune /mnt/kv --older-than 7d --dry-run
  kv-offload prune /mnt/kv --max-bytes 500GiB
  kv-offload prune s3://bucket/kv-offload --model 9c1185a5c5e9fc54
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tiers.add_arguments(parser)
    add = parser.add_argument
    bound = typed(lambda text: 0 if text.strip() == "0" else size(text))
    add(
        "--max-bytes",
        type=bound,
        help="keep only this much, such as 500GiB: the most recently used",
    )
    add("--older-than", type=typed(age), help="delete what has not been used for this long")
    add("--dry-run", action="store_true", help="only say what would be deleted")


def run(options: argparse.Namespace) -> None:
    if options.max_bytes is None and options.older_than is None and not options.model:
        raise UsageError("Say what to delete, with --max-bytes, --older-than or --model.")
    columns: Columns = {
        "tier": ("Tier", str),
        "deleted_records": ("Would delete" if options.dry_run else "Deleted", "{:,}".format),
        "deleted_bytes": ("Size", format_size),
        "kept_records": ("Kept", "{:,}".format),
        "kept_bytes": ("Size", format_size),
    }
    show(options, columns, tiers.for_each(options, partial(_prune, options), deletes=True))


def _prune(options: argparse.Namespace, found: Inventory) -> dict[str, Any]:
    listings = found.all_records
    victims = choose_victims(found, options.max_bytes, options.older_than)
    if not options.dry_run:
        tiers.delete(found, victims)
    return {
        "tier": found.name,
        "dry_run": options.dry_run,
        "deleted_records": len(victims),
        "deleted_bytes": total_bytes(victims),
        "kept_records": len(listings) - len(victims),
        "kept_bytes": total_bytes(listings) - total_bytes(victims),
    }
