"""What one job can do with a tier, across all the forms in which a worker's KV may be stored.

A worker writes in one layout, under one secret. It also reads the layouts and secrets that earlier
engines have used. A layout cuts a block into slices, each with records of its own: one for each KV
head if the records are to fit any TP size, and otherwise just one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from ..cache.groups import KVLayout
from ..cache.keys import Keys
from .encryption import EncryptedTier, secrets_of
from .format.catalog import Catalog, Namespace
from .format.envelope import Secret
from .format.labels import KnownLabels, write_label
from .records.pool_bytes import PoolBytes
from .records.slices import RecordAccess
from .tier import Tier
from .work import Holdings, Part, Progress, RecordName, Search


class RecordLayout(NamedTuple):
    slices: Sequence[tuple[Namespace, PoolBytes]]
    """Their namespaces differ only in the shard."""
    chunk_bytes: int
    """The most that a chunk of one group of full attention has in any slice of any rank."""
    is_of_version_1: bool = False
    """Whether only engines of format version 1 have written it."""


class Store:
    """One worker's view of a tier. It outlives the jobs."""

    def __init__(self, tier: Tier, layout: KVLayout) -> None:
        self.tier, self.layout = tier, layout
        self.labels = KnownLabels(tier)
        self.secrets: Sequence[Secret | None] = secrets_of(tier) or [None]


class TierAccess:
    def __init__(
        self,
        store: Store,
        layouts: Sequence[RecordLayout],
        keys: Keys,
        progress: Progress,
        go_on: Callable[[], bool],
    ) -> None:
        """The first of `layouts` is the one to write."""
        self._store, self._layouts, self._keys = store, layouts, keys
        self._progress, self._go_on = progress, go_on

    def _slices(self, layout: RecordLayout, secret: Secret | None) -> list[RecordAccess]:
        store, slices = self._store, []
        tier = EncryptedTier(store.tier, secret) if secret else store.tier
        for namespace, pool in layout.slices:
            named = namespace._replace(model=_model_of(layout, secret))
            catalog = Catalog(store.layout, store.tier, layout.chunk_bytes, named, self._keys)
            slices.append(
                RecordAccess(tier, catalog, pool, self._progress, self._go_on, store.labels)
            )
        return slices

    def _written(self) -> list[RecordAccess]:
        return self._slices(self._layouts[0], self._store.secrets[0])

    def _readable(self) -> Iterator[list[RecordAccess]]:
        """A form that has no label in the tier costs a miss nothing."""
        yield self._written()
        labels = self._store.labels
        forms = [(layout, secret) for secret in self._store.secrets for layout in self._layouts]
        for layout, secret in forms[1:]:
            is_labelled = labels.has_version_1 if layout.is_of_version_1 else labels.has_any_version
            if is_labelled(_model_of(layout, secret)):
                yield self._slices(layout, secret)

    def probe(self, search: Search) -> Holdings:
        found, limit = [], search.wanted.stop - 1
        for slices in self._readable():
            found.append(_held_by_all(slices, search))
            if found[-1].end(limit) == limit:
                break
        return max(found, key=lambda held: (held.end(limit), held.dense_end))

    def read(self, part: Part) -> None:
        progress = self._progress
        for slices in self._readable():
            start, ends = progress.blocks, []
            own = [records for records in slices if records.holds(part.group)]
            try:
                for records in own:
                    progress.blocks = start
                    records.read(part)
                    ends.append(progress.blocks)
                    if progress.blocks == start:
                        break
            finally:
                if len(own) > 1:
                    progress.blocks = min(ends) if len(ends) == len(own) else start
            if progress.blocks == len(part.blocks):
                return

    def write(self, parts: Sequence[Part], used_ns: int, most_bytes: float = math.inf) -> None:
        """What the tier has already is marked as used, even if `most_bytes` is 0."""
        tier, progress, slices = self._store.tier, self._progress, self._written()
        for number, records in enumerate(slices, 1):
            records.write(parts, used_ns, most_bytes * number / len(slices))
        layout, secret = self._layouts[0], self._store.secrets[0]
        if (label := layout.slices[0][0].label) and (progress.size or not progress.dropped_records):
            write_label(tier, _model_of(layout, secret), label, used_ns)
        progress.usage = tier.usage() if progress.size else None

    def forget(self) -> None:
        """Delete the request's packs."""
        for records in self._written():
            records.forget()

    def find_missing(self, names: Sequence[RecordName]) -> None:
        found = [
            item for records in self._written() for item in records.find_missing(names).items()
        ]
        self._progress.missing = dict(sorted(found, reverse=True))  # The lowest end comes last.


def _model_of(layout: RecordLayout, secret: Secret | None) -> bytes:
    model = layout.slices[0][0].model
    return secret.disguise(model) if secret else model


def _held_by_all(slices: Sequence[RecordAccess], search: Search) -> Holdings:
    found = []
    for records in slices:
        found.append(held := records.probe(search))
        if held.end(search.chunks) < search.wanted.start:  # The others could only shorten it.
            break
    return reduce(Holdings.shared_with, found)
