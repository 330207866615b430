"""Reads a tier's records, and checks each as an engine would."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..storage.encryption import secrets_of
from ..storage.format.envelope import Secret
from ..storage.format.versions import Verdict, judge
from ..storage.tier import Listing, Record, Tier

# A stored size is not trusted with more memory than this.
_LARGEST_RECORD = 2 << 30


def verify(
    tier: Tier, batches: Iterable[Sequence[Listing]], *, deletes: bool
) -> dict[Verdict, list[bytes]]:
    """The keys, by verdict. `deletes` removes the bad ones."""
    secrets = secrets_of(tier)
    keys: dict[Verdict, list[bytes]] = {verdict: [] for verdict in Verdict}
    for batch in batches:
        verdicts = _verdicts(tier, batch, secrets)
        for key, verdict in verdicts.items():
            keys[verdict].append(key)
        if deletes and (bad := [key for key in verdicts if verdicts[key] is Verdict.BAD]):
            tier.delete(bad)
    return keys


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
