"""What one job can do with a tier, across all the forms in which a worker's KV may be stored.

A worker writes in one layout, under one secret, and in the name of the request's author. It also
reads the layouts and secrets that earlier engines have used, and some of what has no author.
A layout cuts a block into slices, each with records of its own: one for each KV
head if the records are to fit any TP size, and otherwise just one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from ..cache.authors import NOBODY, has_salt
from ..cache.groups import KVLayout
from ..cache.keys import Keys
from .encryption import EncryptedTier, secrets_of
from .format.catalog import Catalog, Namespace, with_authors
from .format.envelope import Secret
from .format.labels import MODEL_BYTES, KnownLabels, write_label
from .format.lists import StoredList
from .format.versions import BEFORE_AUTHORS, VERSIONS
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


class _Form(NamedTuple):
    layout: RecordLayout
    secret: Secret | None
    author: bytes

    @property
    def model(self) -> bytes:
        model = self.layout.slices[0][0].model
        model = with_authors(model) if self.author else model
        return self.secret.disguise(model) if self.secret else model


class TierAccess:
    def __init__(
        self,
        store: Store,
        layouts: Sequence[RecordLayout],
        keys: Keys,
        progress: Progress,
        go_on: Callable[[], bool],
        author: bytes = NOBODY,
    ) -> None:
        """The first of `layouts` is the one to write."""
        self._store, self._layouts, self._keys = store, layouts, keys
        self._progress, self._go_on = progress, go_on
        self._written = _Form(layouts[0], store.secrets[0], author)

    def _tier(self, form: _Form) -> Tier:
        return EncryptedTier(self._store.tier, form.secret) if form.secret else self._store.tier

    def _slices(self, form: _Form) -> list[RecordAccess]:
        store, tier, model, slices = self._store, self._tier(form), form.model, []
        for namespace, pool in form.layout.slices:
            named, size = namespace._replace(model=model), form.layout.chunk_bytes
            catalog = Catalog(store.layout, store.tier, size, named, self._keys, form.author)
            slices.append(
                RecordAccess(tier, catalog, pool, self._progress, self._go_on, store.labels)
            )
        return slices

    def _forms(self) -> Iterator[_Form]:
        """A form that has no label in the tier costs a miss nothing."""
        yield self._written
        labels = self._store.labels
        for author, secret, layout in product(
            dict.fromkeys([self._written.author, NOBODY]), self._store.secrets, self._layouts
        ):
            form = _Form(layout, secret, author)
            if form != self._written and labels.has_any(form.model, self._writers(form)):
                yield form

    def _writers(self, form: _Form) -> Container[int]:
        """The format versions of the engines that may have stored the request in this form."""
        if form.layout.is_of_version_1:
            return VERSIONS[:1]
        return BEFORE_AUTHORS if has_salt(self._written.author) and not form.author else VERSIONS

    def probe(self, search: Search) -> Holdings:
        found, limit = [], search.wanted.stop - 1
        for slices in map(self._slices, self._forms()):
            found.append(_held_by_all(slices, search))
            if found[-1].end(limit) == limit:
                break
        return max(found, key=lambda held: (held.end(limit), held.dense_end))

    def read(self, part: Part) -> None:
        progress = self._progress
        for slices in map(self._slices, self._forms()):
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
        tier, progress, slices = self._store.tier, self._progress, self._slices(self._written)
        for number, records in enumerate(slices, 1):
            records.write(parts, used_ns, most_bytes * number / len(slices))
        if progress.size or not progress.dropped_records:
            self._write_label(used_ns)
        progress.usage = tier.usage() if progress.size else None

    def _write_label(self, used_ns: int) -> None:
        if label := self._layouts[0].slices[0][0].label:
            write_label(self._store.tier, self._written.model, label, used_ns)

    def forget(self) -> None:
        """Delete the request's packs."""
        for records in self._slices(self._written):
            records.forget()

    def find_missing(self, names: Sequence[RecordName]) -> None:
        by_author: defaultdict[bytes, dict[int, RecordName]] = defaultdict(dict)
        for position, name in enumerate(names):
            by_author[name[-1]][position] = name
        found = [
            item
            for author, own in by_author.items()
            for records in self._slices(self._written._replace(author=author))
            for item in records.find_missing(own).items()
        ]
        self._progress.missing = dict(sorted(found, reverse=True))  # The lowest end comes last.

    def _list(self, form: _Form, name: str) -> StoredList:
        return StoredList(self._tier(form), form.model[:MODEL_BYTES], form.model, name)

    def read_list(self, name: str, known_head: bytes) -> None:
        for stored in (self._list(form, name) for form in self._forms()):
            if head := stored.head():
                self._progress.listed = None if head == known_head else stored.read(head)
                return

    def write_list(self, name: str, content: bytes, used_ns: int) -> None:
        self._list(self._written, name).write(content, used_ns)
        self._write_label(used_ns)


def _held_by_all(slices: Sequence[RecordAccess], search: Search) -> Holdings:
    found = []
    for records in slices:
        found.append(held := records.probe(search))
        if held.end(search.chunks) < search.wanted.start:  # The others could only shorten it.
            break
    return reduce(Holdings.shared_with, found)
