"""Announces what this engine has put in a tier, and finds out when it has gone.

Any process may evict a record, and none says so. So what was announced is checked again, in turn.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from ..cache.keys import Keys
from ..cache.ram import Ram
from ..observe.events import Announcer, Origin
from ..storage.format.grid import record_blocks_of
from ..storage.work import Part, RecordName
from .link import Ended, TierLink
from .tasks import Audit

# Beyond this many, the oldest are announced as removed, and forgotten.
_MOST_CHUNKS = 500_000
_CHUNKS_AT_ONCE, _INTERVAL_S = 1024, 0.5
# Where each request is costly, and would hold up probes.
_COSTLY_RECORDS_AT_ONCE, _COSTLY_INTERVAL_S = 64, 8.0

_Chunk = tuple[int, bytes]
"""A group and a key."""


class Auditor:
    def __init__(self, tier: TierLink, ram: Ram, announcer: Announcer) -> None:
        self._tier = tier
        self._announcer = announcer
        self._ram = ram
        self._layout = ram.layout
        # Plain tuples, which the garbage collector stops visiting. Checked longest ago first.
        self._records: dict[_Chunk, tuple[RecordName, int]] = {}
        self._asked: dict[_Chunk, tuple[RecordName, int]] = {}
        self._next_at = 0.0
        self._at_once, self._interval_s = _CHUNKS_AT_ONCE, _INTERVAL_S
        if tier.traits.is_costly:
            self._at_once, self._interval_s = (
                _COSTLY_RECORDS_AT_ONCE * tier.traits.span,
                _COSTLY_INTERVAL_S,
            )

    def written(self, origin: Origin, author: bytes, parts: Iterable[Part]) -> None:
        for part in parts:
            group, new = part.group, []
            for blocks, name in self._names(origin.keys, author, part):
                for number in self._announcer.chunks_ended_by(group, blocks):
                    chunk = group, origin.keys[number]
                    if self._records.pop(chunk, None) is None:
                        new.append(number)
                    self._records[chunk] = name, number
                    self._asked.pop(chunk, None)  # An answer on its way may be from before.
            self._announcer.stored(origin, group, new)
        self._remove(list(islice(self._records, max(len(self._records) - _MOST_CHUNKS, 0))))

    def _names(self, keys: Keys, author: bytes, part: Part) -> Iterator[tuple[range, RecordName]]:
        """The part's blocks, by what an audit asks about at once."""
        group, traits = self._layout.groups[part.group], self._tier.traits
        size = self._layout.chunk_tokens // group.block_tokens
        if group.is_sparse:
            for blocks in record_blocks_of(part.extent, part.blocks, traits.span * size):
                last_key = keys[blocks.stop // size - 1]
                yield blocks, (part.group, blocks.start, blocks.stop, last_key, author)
            return
        for blocks in record_blocks_of(part.blocks, part.blocks, traits.pack_chunks * size):
            start, stop = (
                blocks.start // size // traits.pack_chunks * traits.pack_chunks,
                blocks.stop // size,
            )
            yield blocks, (part.group, start, stop, bytes(keys.between(start, stop)), author)

    def plan_step(self) -> None:
        if not self._records or self._ram.now < self._next_at:
            return
        self._next_at = float("inf")
        self._asked = dict(islice(self._records.items(), self._at_once))
        names = list(dict.fromkeys(name for name, _ in self._asked.values()))
        self._tier.send(None, Audit(names), partial(self._answered, names))

    def _answered(self, names: list[RecordName], ended: Ended) -> None:
        found = [
            item for d in ended.details if ended.success for item in d.progress.missing.items()
        ]
        # The chunk from which the tier lacks each name. The lowest of the ranks' comes last.
        missing = {names[n]: end for n, end in sorted(found, reverse=True)}
        asked, self._asked = self._asked, {}
        for chunk in asked:
            self._records[chunk] = self._records.pop(chunk)
        gone = [chunk for chunk, (name, n) in asked.items() if n >= missing.get(name, n + 1)]
        self._remove(gone)
        # Evictions come in the order of the writes, so more may follow these.
        self._next_at = self._ram.now + (0 if gone else self._interval_s)

    def _remove(self, chunks: list[_Chunk]) -> None:
        keys = defaultdict(list)
        for chunk in chunks:
            del self._records[chunk]
            self._asked.pop(chunk, None)
            keys[chunk[0]].append(chunk[1])
        for group, removed in keys.items():
            self._announcer.removed(group, removed)
