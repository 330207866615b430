"""What one job can do with a tier, for one request's records on one worker."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .format.catalog import Catalog
from .format.labels import write_label
from .mover import Mover
from .probe import probe
from .tier import Tier
from .work import Holdings, Part, Progress, RecordName, Search


class TierAccess(NamedTuple):
    tier: Tier
    catalog: Catalog
    mover: Mover
    progress: Progress
    go_on: Callable[[], bool]

    def _has(self, group: int) -> bool:
        """A pipeline stage may have no layer of some groups."""
        return self.mover.block_bytes[group] > 0

    def probe(self, search: Search) -> Holdings:
        groups = list(filter(self._has, range(len(self.mover.block_bytes))))
        return probe(self.tier, self.catalog, groups, search)

    def read(self, part: Part) -> None:
        self.mover.read(self.tier, self.catalog, part, self.progress, self.go_on)

    def write(self, parts: Sequence[Part], used_ns: int) -> None:
        tier, progress, namespace = self.tier, self.progress, self.catalog.namespace
        parts = [part for part in parts if self._has(part.group)]
        self.mover.write(tier, self.catalog, parts, used_ns, progress, self.go_on)
        if namespace.label and not progress.dropped_records:
            write_label(tier, namespace.model, namespace.label, used_ns)
        progress.usage = tier.usage() if progress.size else None

    def find_missing(self, names: Sequence[RecordName]) -> None:
        own = {n: self.catalog.key(*name) for n, name in enumerate(names) if self._has(name[0])}
        present = self.tier.contains(list(own.values())) if own else []
        self.progress.missing = [n for n, there in zip(own, present, strict=True) if not there]
