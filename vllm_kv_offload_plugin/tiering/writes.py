"""Sends one tier the blocks that lie ready in the pool, within its budget."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..cache.ram import Ram
from ..jobs import OnStuck
from ..observe.events import Announcer, Events
from ..storage.work import Part
from .audit import Auditor
from .link import Ended, TierLink
from .request import Owner
from .tasks import Write
from .write_budget import WriteBudget

# Heads, indexes and labels come on top of the KV.
_OVERHEAD_SHARE, _OVERHEAD_BYTES = 0.05, 1 << 16


class Written(NamedTuple):
    is_whole: bool
    first_missing: int
    """Below this chunk, the tier has all the attention KV that it was given."""


class Writer:
    def __init__(self, tier: TierLink, ram: Ram, events: Events | None) -> None:
        self.tier = tier
        self.auditor = None
        if tier.traits.announces and events:
            self.auditor = Auditor(tier, ram, Announcer(events, "STORAGE", tier.traits.locality))
        daily = tier.traits.write_bytes_per_day
        self._budget = WriteBudget(daily) if daily else None
        self._ram = ram
        self.authors_in_flight: dict[object, bytes] = {}
        """Of each job that may yet put KV in the tier, stuck ones included."""

    def write(
        self,
        owner: Owner,
        used_ns: int,
        parts: list[Part],
        then: Callable[[Written], None],
        on_stuck: OnStuck | None = None,
    ) -> None:
        """Parts without frames are not written. What the tier has of them is marked as used."""
        ram, budget, pools = self._ram, self._budget, self._ram.pool_count
        size = sum(len(part.frames) for part in parts) * ram.frame_bytes
        granted, most_bytes = 0.0, math.inf if size else 0
        if budget and size:
            wanted = size * (1 + _OVERHEAD_SHARE) + pools * _OVERHEAD_BYTES
            end = max(self._chunk(part, part.extent.stop) for part in parts)
            granted = budget.reserve(ram.history.appraise(owner.keys, end), wanted, ram.now)
            most_bytes = granted / pools if granted < wanted else math.inf  # For each pool.

        def landed() -> None:
            self.authors_in_flight.pop(landed, None)

        def stuck() -> Callable[[], None]:
            release = on_stuck() if on_stuck else None

            def unstuck() -> None:
                landed()
                if release:
                    release()

            return unstuck

        def ended(job: Ended) -> None:
            if not job.is_stuck:
                landed()
            if budget and size:
                budget.settle(granted, granted if job.is_stuck else job.size, ram.now)
            short = [d.progress for d in job.details if d.progress.dropped_records]
            first_missing = min((p.first_missing for p in short), default=len(owner.keys))
            written = Written(job.success and not short, first_missing * job.success)
            if self.auditor and owner.origin:
                self.auditor.written(
                    owner.origin, owner.context.author, self._present(parts, written)
                )
            then(written)

        if author := owner.context.author:
            self.authors_in_flight[landed] = author
        self.tier.send(owner, Write(parts, used_ns, most_bytes), ended, stuck)

    def _chunk(self, part: Part, block: int) -> int:
        layout = self._ram.layout
        return block // layout.chunk_blocks(layout.groups[part.group])

    def _present(self, parts: list[Part], written: Written) -> list[Part]:
        if written.is_whole:
            return parts
        layout, present = self._ram.layout, []
        for part in parts:
            group = layout.groups[part.group]
            stop = min(part.blocks.stop, written.first_missing * layout.chunk_blocks(group))
            if not group.is_sparse and stop > part.blocks.start:
                present.append(part._replace(blocks=range(part.blocks.start, stop)))
        return present
