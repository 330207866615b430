"""`kv-offload verify`: reads every record, and checks it as an engine would."""

import argparse
from functools import partial
from typing import Any

from ..admin.inventory import Inventory, batches, total_bytes
from ..admin.verify import verify
from ..errors import UsageError
from ..sizes import format_size
from ..storage.format.versions import Verdict
from . import tiers
from .console import Columns, note, progress, show

EXAMPLES = """
  kv-offload verify /mnt/kv
  kv-offload verify /mnt/kv --delete
"""
_BATCH_BYTES = 64 << 20
_COLUMNS: Columns = {
    "tier": ("Tier", str),
    "records": ("Records", "{:,}".format),
    "bytes": ("Size", format_size),
    "bad": ("Bad", "{:,}".format),
    "deleted": ("Deleted", "{:,}".format),
    "newer_format": ("Newer format", "{:,}".format),
    "unknown_key": ("Unknown key", "{:,}".format),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tiers.add_arguments(parser)
    parser.add_argument("--delete", action="store_true", help="delete the bad records")


def run(options: argparse.Namespace) -> None:
    rows = tiers.for_each(options, partial(_verify, options.delete), deletes=options.delete)
    show(options, _COLUMNS, rows)
    if left := sum(row["bad"] - row["deleted"] for row in rows):
        raise UsageError(f"{left} bad record(s). No engine serves them; --delete removes them.")


def _verify(deletes: bool, found: Inventory) -> dict[str, Any]:
    listings = found.all_records
    work = batches(listings, _BATCH_BYTES)
    keys = verify(found.tier, progress(work, desc="Verifying", unit=" batches"), deletes=deletes)
    if encrypted := len(keys[Verdict.OTHER_SECRET]):
        note(
            f"Tier {found.name} has {encrypted} record(s) under an encryption key that was not "
            "given. They are left alone. To check them, pass a config with encryption_key_env."
        )
    if newer := len(keys[Verdict.OTHER_VERSION]):
        note(
            f"Tier {found.name} has {newer} record(s) of a newer format. They are not checked, and "
            "are left alone. Use the release that wrote them."
        )
    bad = [key.hex() for key in keys[Verdict.BAD]]
    return {
        "tier": found.name,
        "records": len(listings),
        "bytes": total_bytes(listings),
        "bad": len(bad),
        "newer_format": newer,
        "unknown_key": encrypted,
        "deleted": len(bad) * deletes,
        "bad_keys": bad,
    }
