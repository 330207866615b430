"""Announces what this engine has put in a tier, and finds out when it has gone.

Any process may evict a record, and none says so. So what was announced is checked again, in turn.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from ..cache.keys import Keys
from ..cache.ram import Ram
from ..observe.events import Announcer, Origin
from ..storage.format.grid import record_blocks_of
from ..storage.work import Adapter, Part, RecordName
from .link import TierJob, TierLink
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
        self._records: dict[_Chunk, tuple[tuple[int, str] | None, RecordName]] = {}
        self._asked: dict[_Chunk, RecordName] = {}
        self._next_at = 0.0
        self._at_once, self._interval_s = _CHUNKS_AT_ONCE, _INTERVAL_S
        if tier.traits.is_costly:
            self._at_once, self._interval_s = (
                _COSTLY_RECORDS_AT_ONCE * tier.traits.span,
                _COSTLY_INTERVAL_S,
            )

    def written(self, origin: Origin, adapter: Adapter | None, parts: Iterable[Part]) -> None:
        owner = adapter and (adapter[0], adapter[1])
        for part in parts:
            group, new = part.group, []
            size = self._layout.chunk_tokens // self._layout.groups[group].block_tokens
            for blocks in record_blocks_of(part.extent, part.blocks, self._tier.traits.span * size):
                name = (group, blocks.start, blocks.stop, origin.keys[blocks.stop // size - 1])
                for number in self._announcer.chunks_ended_by(group, blocks):
                    chunk = group, origin.keys[number]
                    if self._records.pop(chunk, None) is None:
                        new.append(number)
                    self._records[chunk] = owner, name
                    self._asked.pop(chunk, None)  # An answer on its way may be from before.
            self._announcer.stored(origin, group, new)
        self._remove(list(islice(self._records, max(len(self._records) - _MOST_CHUNKS, 0))))

    def plan_step(self) -> None:
        if not self._records or self._ram.now < self._next_at:
            return
        self._next_at = float("inf")
        first = list(islice(self._records.items(), self._at_once))
        owner = first[0][1][0]
        self._asked = {chunk: name for chunk, (other, name) in first if other == owner}
        names = list(set(self._asked.values()))
        job = _AuditJob(self._tier, self, names)
        self._tier.send(job, Keys(), owner and Adapter(*owner), Audit(names))

    def answered(self, missing: set[RecordName]) -> None:
        asked, self._asked = self._asked, {}
        for chunk in asked:
            self._records[chunk] = self._records.pop(chunk)
        self._remove([chunk for chunk, name in asked.items() if name in missing])
        # Evictions come in the order of the writes, so more may follow these.
        self._next_at = self._ram.now + (0 if missing else self._interval_s)

    def _remove(self, chunks: list[_Chunk]) -> None:
        keys = defaultdict(list)
        for chunk in chunks:
            del self._records[chunk]
            self._asked.pop(chunk, None)
            keys[chunk[0]].append(chunk[1])
        for group, removed in keys.items():
            self._announcer.removed(group, removed)


class _AuditJob(TierJob):
    def __init__(self, tier: TierLink, auditor: Auditor, names: list[RecordName]) -> None:
        super().__init__(tier)
        self._auditor = auditor
        self._names = names

    def finish(self, success: bool) -> None:
        self.tier.ended(self, success, None)
        missing = [n for detail in self.details if success for n in detail.progress.missing]
        self._auditor.answered({self._names[n] for n in missing})
