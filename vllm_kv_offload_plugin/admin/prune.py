"""Chooses what to delete from a tier."""

import time

from ..errors import UsageError
from ..storage.format.catalog import DEPTH_IN_KEY
from ..storage.format.labels import label_keys
from ..storage.tier import Listing
from .inventory import Inventory


def choose_victims(
    found: Inventory, max_bytes: int | None, max_age_s: float | None
) -> list[Listing]:
    """The least recently used, or with neither bound, all.

    Tails are older than their prefixes, and a model's label goes with its last record.
    """
    if max_bytes is None and max_age_s is None:
        return found.all_records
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
    cutoff = -1 if max_age_s is None else time.time_ns() - max_age_s * 1e9
    size, victims = sum(listing.size for _, _, listing in dated), []
    dated.sort(key=lambda item: item[2].key[DEPTH_IN_KEY], reverse=True)  # For equal times.
    for used_ns, _, listing in sorted(dated, key=lambda item: item[:2]):
        if used_ns >= cutoff and (max_bytes is None or size <= max_bytes):
            break
        victims.append(listing)
        size -= listing.size
    return victims
