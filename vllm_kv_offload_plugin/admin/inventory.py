"""What a tier holds, for each model."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..storage.format.labels import MODEL_BYTES, read_label
from ..storage.tier import Listing, Tier
from ..storage.work import in_batches
from .targets import Target

# Engines wait for the lock that a deletion holds.
_BATCH_RECORDS = 128


class Inventory(NamedTuple):
    name: str
    tier: Tier
    records: dict[bytes, list[Listing]]
    """By model."""
    labels: dict[bytes, str | None]

    @classmethod
    def of(cls, target: Target, listings: Iterable[Listing]) -> "Inventory":
        records: dict[bytes, list[Listing]] = {}
        for listing in listings:
            records.setdefault(listing.key[:MODEL_BYTES], []).append(listing)
        labels = {model: read_label(target.tier, model) for model in records}
        return cls(target.name, target.tier, records, labels)

    @property
    def all_records(self) -> list[Listing]:
        return [listing for listings in self.records.values() for listing in listings]

    def called(self, wanted: str) -> "Inventory":
        """`wanted` is an id, a label, or the model's name in a label."""
        return self._only(
            model
            for model, label in self.labels.items()
            if wanted.lower() == model.hex()
            or wanted in (label, label and label.rpartition(" (")[0])
        )

    def surely_ours(self) -> "Inventory":
        is_ours = not self.tier.lists_foreign_values
        return self._only(model for model in self.records if is_ours or self.labels[model])

    def _only(self, models: Iterable[bytes]) -> "Inventory":
        return self._replace(records={model: self.records[model] for model in models})


def total_bytes(listings: Iterable[Listing]) -> int:
    return sum(listing.size for listing in listings)


def batches(listings: Sequence[Listing], most_bytes: float = math.inf) -> list[list[Listing]]:
    return [*in_batches(listings, _BATCH_RECORDS, lambda listing: listing.size, most_bytes)]
