"""What one job can do with a tier, for one request's records of one namespace."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ...cache.keys import Keys
from ..format.catalog import Catalog
from ..format.labels import KnownLabels
from ..tier import Tier
from ..work import Holdings, Part, Progress, RecordName, Search
from .packs import Packs
from .plain import PlainRecords
from .pool_bytes import PoolBytes


class RecordAccess:
    """Full attention is written as packs, and windows and states as plain records."""

    def __init__(
        self,
        tier: Tier,
        catalog: Catalog,
        pool: PoolBytes,
        progress: Progress,
        go_on: Callable[[], bool],
        labels: KnownLabels,
    ) -> None:
        self._has_version_1 = partial(labels.has_any, catalog.namespace.model, [1])
        self._catalog, self._progress = catalog, progress
        self._packs = Packs(tier, catalog, pool, progress, go_on)
        self._plain = PlainRecords(tier, catalog, pool, progress, go_on)
        # A pipeline stage may have no layer of some groups.
        own = [group for group in catalog.layout.groups if pool.block_bytes[group.index]]
        self._dense = [group.index for group in own if not group.is_sparse]
        self._sparse = [group.index for group in own if group.is_sparse]

    def probe(self, search: Search) -> Holdings:
        dense_end = search.chunks
        for group in self._dense if search.dense_from < dense_end else ():
            dense_end = self._reach(group, search.dense_from, dense_end)
        if not self._sparse:
            return Holdings(dense_end, None)
        points = self._plain.resume_points(self._sparse, search, dense_end)
        return Holdings(dense_end, points)

    def _reach(self, group: int, start: int, stop: int) -> int:
        """Engines of both format versions may have stored stretches of one prompt."""
        end = self._packs.reach(group, start, stop)
        in_plain = partial(self._plain.reach, group, is_expected=self._has_version_1)
        while end < stop and (plain := in_plain(end, stop)) > end:
            end = self._packs.reach(group, plain, stop)
            if end == plain:
                break
        return end

    def holds(self, group: int) -> bool:
        return group in self._dense or group in self._sparse

    def read(self, part: Part) -> None:
        """Goes on from `progress.blocks`."""
        if part.group in self._sparse:
            self._plain.read(part)
            return
        self._packs.read(part)
        while (before := self._progress.blocks) < len(part.blocks):
            self._plain.read(self._as_plain(part))
            if self._progress.blocks in (before, len(part.blocks)):
                return
            self._packs.read(part)

    def _as_plain(self, part: Part) -> Part:
        """A last plain record may be short, and its name depends on where it ends."""
        catalog, size = self._catalog, self._catalog.chunk_blocks(part.group)
        if catalog.span == 1:
            return part
        start = (part.blocks.start + self._progress.blocks) // size
        stop = -(-part.blocks.stop // size)
        stop = min(stop + -stop % catalog.span, catalog.chunks)
        end = self._plain.reach(part.group, start, stop, lambda: True) * size
        return part._replace(
            blocks=part.blocks[: max(end - part.blocks.start, 0)], extent=range(end)
        )

    def write(self, parts: Sequence[Part], used_ns: int, most_bytes: float) -> None:
        """What the tier has already is marked as used, even if `most_bytes` is 0."""
        for part in parts:
            if part.group in self._dense and not self._packs.write(part, used_ns, most_bytes):
                most_bytes = 0  # Nothing after a hole could be resumed.
        self._plain.write([p for p in parts if p.group in self._sparse], used_ns, most_bytes)

    def forget(self) -> None:
        for group in self._dense:
            self._packs.forget(group)

    def find_missing(self, names: Mapping[int, RecordName]) -> dict[int, int]:
        catalog = self._catalog
        plain = {n: catalog.key(*name[:4]) for n, name in names.items() if name[0] in self._sparse}
        present = self._plain.contains(list(plain.values()))
        missing = {n: 0 for n, there in zip(plain, present, strict=True) if not there}
        for n, (group, start, stop, keys, _) in names.items():
            if group in self._dense:
                width = len(keys) // (stop - start)
                catalog.keys = Keys.from_packed(bytes(start * width) + keys, width)
                if (end := self._packs.held_end(group, range(start, stop))) < stop:
                    missing[n] = end
        return missing
