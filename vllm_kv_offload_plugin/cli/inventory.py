"""What a tier holds, as `ls`, `verify` and `prune` see it."""

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ..errors import UsageError
from ..storage.format.labels import MODEL_BYTES, read_label
from ..storage.s3 import S3Tier
from ..storage.tier import Listing, Tier
from . import targets
from .console import progress

T = TypeVar("T")


class Inventory(NamedTuple):
    name: str
    tier: Tier
    records: dict[bytes, list[Listing]]
    """By model."""
    labels: dict[bytes, str | None]

    @property
    def all_records(self) -> list[Listing]:
        return [listing for listings in self.records.values() for listing in listings]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tier", help=targets.HELP)
    parser.add_argument("--model", help="only this model: an id from ls, or its whole name")


def for_each_tier(
    options: argparse.Namespace, action: Callable[[Inventory], T], *, deletes: bool = False
) -> list[T]:
    """Tiers are opened read-only, so that opening one creates and evicts nothing."""
    if options.model == "":
        raise UsageError("--model is empty. Give an id or a name from `kv-offload ls`.")
    results, found_model = [], not options.model
    for target in targets.tiers_of(options.tier, access_mode="read"):
        if deletes and not target.may_write:
            print(f"Tier {target.name} is read-only, and is left alone.", file=sys.stderr)
            continue
        with target.opened() as tier:
            records: dict[bytes, list[Listing]] = {}
            for listing in progress(tier.scan(), desc=f"Listing {target.name}", unit=" records"):
                records.setdefault(listing.key[:MODEL_BYTES], []).append(listing)
            labels = {model: read_label(tier, model) for model in records}
            if wanted := options.model:
                records = {m: r for m, r in records.items() if _is_called(wanted, m, labels[m])}
                found_model |= bool(records)
            elif deletes and isinstance(tier, S3Tier) and not all(labels.values()):
                # Other programs name objects by their SHA-256 too.
                print("Objects of no known model are left alone, without --model.", file=sys.stderr)
                records = {model: listings for model, listings in records.items() if labels[model]}
            results.append(action(Inventory(target.name, tier, records, labels)))
    if not found_model:
        raise UsageError(f"No model is called {options.model!r}. `kv-offload ls` shows the names.")
    return results


def _is_called(wanted: str, model: bytes, label: str | None) -> bool:
    return wanted.lower() == model.hex() or wanted in (label, label and label.rpartition(" (")[0])
