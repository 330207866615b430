"""Sends one tier the blocks that lie ready in RAM, within its budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..cache.keys import Keys
from ..cache.ram import Ram
from ..observe import metrics
from ..observe.events import Announcer, Events, Origin
from ..storage.work import Adapter, Part
from .audit import Auditor
from .link import Room, TierJob, TierLink
from .tasks import Write
from .write_budget import WriteBudget

# Heads, indexes and labels come on top of the KV.
_OVERHEAD_SHARE, _OVERHEAD_BYTES = 0.05, 1 << 16


class Owner(NamedTuple):
    """The request whose KV it is. This may outlive it."""

    keys: Keys
    origin: Origin | None
    adapter: Adapter | None
    used_ns: int


class WriteRoom(Room, Protocol):
    def written(self, tier: TierLink, is_whole: bool, first_missing: int) -> None:
        """The job has ended. Below chunk `first_missing`, the tier has all the attention KV."""


class Writer:
    def __init__(
        self, tier: TierLink, ram: Ram, events: Events | None, frame_bytes: Sequence[int]
    ) -> None:
        """`frame_bytes` are those of each pool. One worker writes for each."""
        self.tier = tier
        self.auditor = None
        if tier.traits.announces and events:
            self.auditor = Auditor(tier, ram, Announcer(events, "STORAGE", tier.traits.locality))
        daily = tier.traits.write_bytes_per_day
        self._budget = WriteBudget(daily) if daily else None
        self._ram = ram
        self._frame_bytes = frame_bytes

    def write(self, owner: Owner, end: int, parts: list[Part], room: WriteRoom) -> None:
        """`end` is the last chunk of the prompt or answer that the parts are of."""
        granted, most_bytes, pools = 0.0, math.inf, len(self._frame_bytes)
        if self._budget:
            size = sum(len(part.frames) for part in parts) * sum(self._frame_bytes)
            wanted = size * (1 + _OVERHEAD_SHARE) + pools * _OVERHEAD_BYTES
            granted = self._budget.reserve(
                self._ram.appraise(owner.keys, end), wanted, self._ram.now
            )
            most_bytes = granted / pools if granted < wanted else math.inf
        self._send(owner, Write(parts, owner.used_ns, most_bytes), room, granted)

    def touch(self, owner: Owner, parts: list[Part], room: WriteRoom) -> None:
        """Only mark as used what the tier has. These parts have no frames."""
        self._send(owner, Write(parts, owner.used_ns, most_bytes=0), room, granted=0)

    def _send(self, owner: Owner, task: Write, room: WriteRoom, granted: float) -> None:
        job = _WriteJob(self, owner, task.parts, room, granted)
        self.tier.send(job, owner.keys, owner.adapter, task)

    def settle(self, granted: float, written: float) -> None:
        if self._budget:
            self._budget.settle(granted, written, self._ram.now)


class _WriteJob(TierJob):
    def __init__(
        self, writer: Writer, owner: Owner, parts: list[Part], room: WriteRoom, granted: float
    ) -> None:
        super().__init__(writer.tier)
        self._writer, self._owner, self._parts = writer, owner, parts
        self._room, self._granted = room, granted
        self._is_stuck = False

    def finish(self, success: bool) -> None:
        writer, owner = self._writer, self._owner
        self.tier.ended(self, success, metrics.TIER_WRITE)
        writer.settle(self._granted, self._granted if self._is_stuck else self.size)
        short = [d.progress for d in self.details if d.progress.dropped_records]
        if success and not short and writer.auditor and owner.origin:
            writer.auditor.written(owner.origin, owner.adapter, self._parts)
        first_missing = min((p.first_missing for p in short), default=len(owner.keys))
        self._room.written(self.tier, success and not short, first_missing if success else 0)

    def quarantine(self) -> None:
        self._is_stuck = True
        self._room.quarantine()

    def end_quarantine(self) -> None:
        self._room.end_quarantine()
