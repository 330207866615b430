"""`kv-offload verify`: reads every record, and checks it as an engine would."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import UsageError
from ..sizes import format_size
from ..storage.encryption import secrets_of
from ..storage.format.envelope import Secret
from ..storage.format.versions import Verdict, judge
from ..storage.tier import Listing, Record, Tier
from . import inventory
from .console import Columns, progress, table

EXAMPLES = """
  kv-offload verify /mnt/kv
  kv-offload verify /mnt/kv --delete
"""
_BATCH_BYTES = 64 << 20
_BATCH_RECORDS = 256
# A stored size is not trusted with more memory than this.
_LARGEST_RECORD = 2 << 30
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
    inventory.add_arguments(parser)
    parser.add_argument("--delete", action="store_true", help="delete the bad records")


def run(options: argparse.Namespace) -> None:
    rows = inventory.for_each_tier(
        options, partial(_verify, deletes=options.delete), deletes=options.delete
    )
    print(json.dumps(rows, indent=2) if options.json else table(_COLUMNS, rows))
    if left := sum(row["bad"] - row["deleted"] for row in rows):
        raise UsageError(f"{left} bad record(s). No engine serves them; --delete removes them.")


def _verify(found: inventory.Inventory, *, deletes: bool) -> dict[str, Any]:
    listings, bad, secrets = found.all_records, [], secrets_of(found.tier)
    seen: Counter[Verdict] = Counter()
    size = sum(listing.size for listing in listings)
    with progress(total=size, desc=f"Verifying {found.name}", unit="B", unit_scale=True) as bar:
        for batch in _batches(listings):
            verdicts = _verdicts(found.tier, batch, secrets)
            keys = [key for key, verdict in verdicts.items() if verdict is Verdict.BAD]
            seen.update(verdicts.values())
            if keys and deletes:
                found.tier.delete(keys)
            bad += [key.hex() for key in keys]
            bar.update(sum(listing.size for listing in batch))
    if encrypted := seen[Verdict.OTHER_SECRET]:
        print(
            f"Tier {found.name} has {encrypted} record(s) under an encryption key that was not "
            "given. They are left alone. To check them, pass a config with encryption_key_env.",
            file=sys.stderr,
        )
    if newer := seen[Verdict.OTHER_VERSION]:
        print(
            f"Tier {found.name} has {newer} record(s) of a newer format. They are not checked, and "
            "are left alone. Use the release that wrote them.",
            file=sys.stderr,
        )
    counts = {"records": len(listings), "bytes": size, "bad": len(bad), "newer_format": newer}
    counts["unknown_key"] = encrypted
    return {"tier": found.name, **counts, "deleted": len(bad) * deletes, "bad_keys": bad}


def _batches(listings: Sequence[Listing]) -> Iterator[list[Listing]]:
    batch, size = [], 0
    for listing in listings:
        batch.append(listing)
        size += listing.size
        if size >= _BATCH_BYTES or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _verdicts(
    tier: Tier, batch: Sequence[Listing], secrets: Sequence[Secret]
) -> dict[bytes, Verdict]:
    """A record that an engine has evicted or replaced meanwhile gets none."""
    sizes = dict(zip([listing.key for listing in batch], tier.exact_sizes(batch), strict=True))
    absurd = [key for key, size in sizes.items() if not 0 < size <= _LARGEST_RECORD]
    records = [
        Record(key, [np.zeros(size, np.uint8)]) for key, size in sizes.items() if key not in absurd
    ]
    present = tier.contains(absurd) if absurd else []
    return {key: Verdict.BAD for key, there in zip(absurd, present, strict=True) if there} | {
        r.key: judge(r.key, r.buffers[0][:size], secrets)
        for r, size in zip(records, tier.read(records) if records else [], strict=True)
        if size in (0, r.size)
    }
