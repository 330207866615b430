"""Divides what a request lacks among the tiers that have it, and reads it into RAM."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..cache.context import Purpose
from ..cache.groups import KVGroup
from ..cache.host_cache import Slots
from ..cache.ram import Ram
from ..observe import metrics
from ..observe.breakdown import Breakdown, Reason
from ..storage.work import READ_JOB_BYTES, Holdings, Part
from .link import TierJob, TierLink
from .request import TierRequest
from .tasks import Read

_MOST_JOBS = 64
# Small records are bound by latency, so even a read of few bytes is split.
_PARALLEL_JOBS = 4
_FEWEST_JOB_CHUNKS = 8


class Portion(NamedTuple):
    """Blocks of one group that one job is to read."""

    tier: TierLink
    group: KVGroup
    blocks: range
    extent: range


class Reads:
    def __init__(self, ram: Ram, frame_bytes: int) -> None:
        self._ram = ram
        self._size = size = ram.layout.chunk_tokens
        groups = ram.layout.groups
        self._dense = [group for group in groups if not group.is_sparse]
        self._sparse = [group for group in groups if group.is_sparse]
        chunk_frames = max(size // g.block_tokens * ram.block_frames[g.index] for g in groups)
        self._job_chunks = max(READ_JOB_BYTES // frame_bytes, 1) // chunk_frames

    def divide(
        self, holdings: Sequence[tuple[TierLink, Holdings]], start: int, end: int, length: int
    ) -> list[Portion]:
        """Each stretch of attention KV from the first tier that has it, then the windows.

        `start` and `end` are in chunks, and the request's `length` is in tokens.
        """
        portions = []
        by_count = max((end - start) // _PARALLEL_JOBS, _FEWEST_JOB_CHUNKS)
        job_chunks = max(min(self._job_chunks, by_count), (end - start) // _MOST_JOBS)
        for tier, held in holdings if self._dense else ():
            step = max(job_chunks // tier.traits.span, 1) * tier.traits.span
            while start < (reach := min(held.dense_end, end)):
                stop = min((start // step + 1) * step, reach)
                for group in self._dense:
                    n = self._size // group.block_tokens
                    blocks = range(start * n, stop * n)
                    portions.append(Portion(tier, group, blocks, range(held.dense_end * n)))
                start = stop
        for group in self._sparse:
            tier = next(tier for tier, held in holdings if held.points and end in held.points)
            blocks = group.needed_blocks(end * self._size, length)
            if blocks or not group.is_drafter:
                portions.append(Portion(tier, group, blocks, group.needed_blocks(end * self._size)))
        return portions

    def frames(self, portion: Portion) -> int:
        return len(portion.blocks) * self._ram.block_frames[portion.group.index]

    def sources(self, portions: Sequence[Portion], gain: range) -> list[tuple[str, range]]:
        """Attention KV counts for its tier. Without any, the window or state gets the credit."""
        sources = [
            (tier.traits.label, range(blocks.start * size, blocks.stop * size))
            for tier, group, blocks, _ in portions
            if group in self._dense[:1] and (size := group.block_tokens)
        ]
        return sources or [(portion.tier.traits.label, gain) for portion in portions[:1]]

    def send(
        self, request: TierRequest, portions: Iterable[Portion], breakdown: Breakdown, end: int
    ) -> None:
        keys, context = request.current_keys(), request.context
        for tier, group, blocks, extent in portions:
            manager = self._ram.tier_managers[group.index]
            for slots in manager.prepare_store(keys, blocks, context, purpose=Purpose.TIER_READ):
                job = _ReadJob(tier, self._ram, slots, request, breakdown, end * self._size)
                task = Read(Part(slots.group, slots.blocks, slots.frames, extent))
                tier.send(job, keys, request.adapter, task)


class _ReadJob(TierJob):
    def __init__(
        self,
        tier: TierLink,
        ram: Ram,
        slots: Slots,
        request: TierRequest,
        breakdown: Breakdown,
        end_tokens: int,
    ) -> None:
        super().__init__(tier)
        self._ram, self._slots = ram, slots
        self._context, self._origin = request.context, request.origin()
        self._breakdown, self._end_tokens = breakdown, end_tokens

    def finish(self, success: bool) -> None:
        ram, slots = self._ram, self._slots
        self.tier.ended(self, success, metrics.TIER_READ)
        if bad := sum(detail.progress.bad_records for detail in self.details):
            self.tier.count(metrics.TIER_BAD_RECORDS, bad)
        verified = min((d.progress.blocks for d in self.details), default=0) if success else 0
        if verified:
            frames = len(slots.frames) * verified / len(slots.blocks)
            self.tier.read_rate.add(frames, max(self.seconds), ram.now)
        if verified < len(slots.blocks):
            self._breakdown.note(Reason.TIER_FAULT, self._end_tokens)
        ram.complete_store(slots, self._context, verified, self._origin, Purpose.TIER_READ)

    def quarantine(self) -> None:
        self._ram.quarantine([self._slots])

    def end_quarantine(self) -> None:
        self._ram.end_quarantine([self._slots])
