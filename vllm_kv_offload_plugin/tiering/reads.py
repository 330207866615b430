"""Divides what a request lacks among the tiers that have it, and reads it into RAM."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from ..cache.context import Purpose
from ..cache.groups import KVGroup
from ..cache.host_cache import Slots
from ..cache.keys import Keys
from ..cache.ram import Ram
from ..observe import metrics
from ..observe.breakdown import Breakdown, Reason
from ..storage.work import READ_JOB_BYTES, Adapter, Holdings, Part
from .link import Room, TierJob, TierLink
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


class Fetch(NamedTuple):
    """What all the reads for one request share."""

    keys: Keys
    adapter: Adapter | None
    tiers: Sequence[TierLink]
    """Those that it may read from, in order."""
    breakdown: Breakdown
    end_tokens: int


class ReadRoom(Room, Protocol):
    def read(self, verified: int) -> None:
        """No more will be read than these first blocks."""


class _Attempt(NamedTuple):
    fetch: Fetch
    part: Part
    room: ReadRoom
    verified: int = 0
    """Blocks before `part` that earlier tiers have given."""


class Reads:
    def __init__(self, ram: Ram, frame_bytes: int) -> None:
        self._ram = ram
        self._size = size = ram.layout.chunk_tokens
        groups = ram.layout.groups
        self._dense = [group for group in groups if not group.is_sparse]
        self._sparse = [group for group in groups if group.is_sparse]
        chunk_frames = max(size // g.block_tokens * ram.block_frames[g.index] for g in groups)
        self._job_chunks = max(READ_JOB_BYTES // frame_bytes, 1) // chunk_frames
        self._retries: list[tuple[TierLink, _Attempt]] = []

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
            step = max(job_chunks // tier.traits.pack_chunks, 1) * tier.traits.pack_chunks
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

    def send(self, request: TierRequest, fetch: Fetch, portions: Iterable[Portion]) -> None:
        """Read them into the cache."""
        for tier, group, blocks, extent in portions:
            manager = self._ram.tier_managers[group.index]
            for slots in manager.prepare_store(
                fetch.keys, blocks, request.context, purpose=Purpose.TIER_READ
            ):
                part = Part(slots.group, slots.blocks, slots.frames, extent)
                self.read(fetch, tier, part, _CacheRoom(self._ram, slots, request))

    def read(self, fetch: Fetch, tier: TierLink, part: Part, room: ReadRoom) -> None:
        """What this tier fails to give is asked of the later ones."""
        self._try(tier, _Attempt(fetch, part, room))

    def _try(self, tier: TierLink, attempt: _Attempt) -> None:
        job = _ReadJob(tier, self, attempt)
        tier.send(job, attempt.fetch.keys, attempt.fetch.adapter, Read(attempt.part))

    def ended(self, job: "_ReadJob", blocks: int, is_stuck: bool) -> None:
        (fetch, part, room, verified), tier = job.attempt, job.tier
        group, frames = self._ram.layout.groups[part.group], self._ram.block_frames[part.group]
        if blocks:
            tier.read_rate.add(blocks * frames, max(job.seconds), self._ram.now)
            if group in self._dense[:1]:
                start = part.blocks.start * group.block_tokens
                fetch.breakdown.was_read(
                    tier.traits.label, range(start, start + blocks * group.block_tokens)
                )
            elif not self._dense and part.group == 0:
                fetch.breakdown.was_read(tier.traits.label, range(fetch.end_tokens))
        rest = part._replace(blocks=part.blocks[blocks:], frames=part.frames[blocks * frames :])
        attempt = _Attempt(fetch, rest, room, verified + blocks)
        later = (t for t in fetch.tiers if t.traits.position > tier.traits.position)
        # A stuck job may yet write to the frames.
        if rest.blocks and not is_stuck and (next_tier := next(later, None)):
            self._retries.append((next_tier, attempt))
        else:
            _end(attempt)

    @property
    def is_busy(self) -> bool:
        return bool(self._retries)

    def plan_step(self, may_read: bool) -> None:
        retries, self._retries = self._retries, []
        for tier, attempt in retries:
            self._try(tier, attempt) if may_read else _end(attempt)


def _end(attempt: _Attempt) -> None:
    if attempt.part.blocks:
        attempt.fetch.breakdown.note(Reason.TIER_FAULT, attempt.fetch.end_tokens)
    attempt.room.read(attempt.verified)


class _ReadJob(TierJob):
    def __init__(self, tier: TierLink, reads: Reads, attempt: _Attempt) -> None:
        super().__init__(tier)
        self._reads, self.attempt = reads, attempt
        self._is_stuck = False

    def finish(self, success: bool) -> None:
        self.tier.ended(self, success, metrics.TIER_READ)
        verified = min((d.progress.blocks for d in self.details), default=0) if success else 0
        self._reads.ended(self, verified, self._is_stuck)

    def quarantine(self) -> None:
        self._is_stuck = True
        self.attempt.room.quarantine()

    def end_quarantine(self) -> None:
        self.attempt.room.end_quarantine()


class _CacheRoom:
    def __init__(self, ram: Ram, slots: Slots, request: TierRequest) -> None:
        self._ram, self.slots = ram, slots
        self._context, self._origin = request.context, request.origin()

    def read(self, verified: int) -> None:
        self._ram.complete_store(
            self.slots, self._context, verified, self._origin, Purpose.TIER_READ
        )

    def quarantine(self) -> None:
        self._ram.quarantine([self.slots])

    def end_quarantine(self) -> None:
        self._ram.end_quarantine([self.slots])
