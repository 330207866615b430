"""Divides what a request lacks among the tiers that have it, and notes what they then give."""

from collections.abc import Sequence
from typing import NamedTuple

from ..cache.ram import Ram
from ..observe.breakdown import Breakdown, Reason
from ..storage.work import READ_JOB_BYTES, Holdings, Part
from .link import Ended, TierLink
from .request import Stretch

_MOST_JOBS = 64
# Small records are bound by latency, so even a read of few bytes is split.
_PARALLEL_JOBS = 4
_FEWEST_JOB_CHUNKS = 8


class Fetch(NamedTuple):
    """The reads for one request."""

    stretches: Sequence[Stretch]
    tiers: Sequence[TierLink]
    """Those that it may read from, in order."""
    breakdown: Breakdown
    gain: range
    """The tokens that it adds to the hit."""

    def tier_at(self, position: int) -> TierLink:
        return next(tier for tier in self.tiers if tier.traits.position == position)

    def tier_after(self, position: int) -> TierLink | None:
        return next((tier for tier in self.tiers if tier.traits.position > position), None)

    def credit(self, ram: Ram, tier: TierLink, group: int, blocks: range) -> None:
        """Attention KV counts for its tier. Without any, the window or state gets the credit."""
        first = min(ram.layout.groups, key=lambda group: group.is_sparse)
        if group == first.index and blocks:
            tokens = range(blocks.start * first.block_tokens, blocks.stop * first.block_tokens)
            self.breakdown.was_read(tier.traits.label, self.gain if first.is_sparse else tokens)

    def verified(self, ram: Ram, tier: TierLink, part: Part, job: Ended) -> int:
        """How many of the part's first blocks all ranks have read."""
        blocks = min((d.progress.blocks for d in job.details), default=0) if job.success else 0
        if blocks:
            tier.read_rate.add(blocks * ram.block_frames[part.group], job.seconds, ram.now)
            self.credit(ram, tier, part.group, part.blocks[:blocks])
        return blocks

    def failed(self) -> None:
        self.breakdown.note(Reason.TIER_FAULT, self.gain.stop)


def divide(
    ram: Ram, holdings: Sequence[tuple[TierLink, Holdings]], chunks: range, length: int
) -> list[Stretch]:
    """Attention KV from the first tier that has it, then the windows: one stretch for each job.

    The request's `length` is in tokens.
    """
    layout, start, end, stretches = ram.layout, chunks.start, chunks.stop, []
    dense = [group for group in layout.groups if not group.is_sparse]
    chunk_frames = max(layout.chunk_blocks(g) * ram.block_frames[g.index] for g in layout.groups)
    by_bytes = max(READ_JOB_BYTES // ram.frame_bytes, 1) // chunk_frames
    by_count = max((end - start) // _PARALLEL_JOBS, _FEWEST_JOB_CHUNKS)
    job_chunks = max(min(by_bytes, by_count), (end - start) // _MOST_JOBS)
    for tier, held in holdings if dense else ():
        step = max(job_chunks // tier.traits.pack_chunks, 1) * tier.traits.pack_chunks
        while start < (reach := min(held.dense_end, end)):
            stop = min((start // step + 1) * step, reach)
            for group in dense:
                n = layout.chunk_blocks(group)
                blocks, extent = range(start * n, stop * n), range(held.dense_end * n)
                stretches.append(Stretch(group, blocks, (), extent, tier.traits.position))
            start = stop
    for group in (group for group in layout.groups if group.is_sparse):
        tier = next(tier for tier, held in holdings if held.points and end in held.points)
        extent = group.needed_blocks(end * layout.chunk_tokens)
        if blocks := group.needed_blocks(end * layout.chunk_tokens, length):
            stretches.append(Stretch(group, blocks, (), extent, tier.traits.position))
    return stretches
