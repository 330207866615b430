"""Fills RAM from the tiers while a request queues: probe, wait for room, read."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

from ...cache.context import ReqContext
from ...cache.costs import Rate, is_load_too_slow
from ...cache.host_cache import Slots
from ...cache.lookup import Answer, longest_expected
from ...cache.manager import OffloadingManager
from ...storage.mover import READ_JOB_BYTES
from ...storage.probe import Holdings
from .. import metrics
from ..outcomes import Outcome, Reason, Stretch
from ..requests import UNLIMITED, Tracked, may_load_from
from .orders import Probe, Read
from .state import TierBoard, TierJob, TierState, adapter_of, part_of

_MOST_JOBS = 64
# Small records are bound by latency, so even a read of few bytes is split.
_PARALLEL_JOBS = 4
_FEWEST_JOB_CHUNKS = 8
# Queued requests may take this share of RAM. The rest is for those that run.
_QUEUED_SHARE = 0.5


class _Stage(Enum):
    NEW = auto()
    PROBING = auto()
    AWAITING_ROOM = auto()
    SETTLED = auto()
    """Its reads have been sent, or it needs none."""


@dataclass(eq=False, slots=True)
class _Prefetch:
    tracked: Tracked
    context: ReqContext
    """Holds what is read in RAM until the request has its own lease."""
    tiers: list[TierState]
    stage: _Stage = _Stage.NEW
    limit: int = 0
    unanswered: set[TierState] = field(default_factory=set)
    holdings: dict[TierState, Holdings] = field(default_factory=dict)
    frames: int = 0
    has_fault: bool = False
    """Whether a tier has failed to say what it has."""


class _Piece(NamedTuple):
    tier: TierState
    manager: OffloadingManager
    blocks: range
    extent: range


class Prefetches:
    def __init__(self, board: TierBoard, prefill_rate: Rate) -> None:
        self._board = board
        self._shared = board.shared
        self._layout = board.shared.model.layout
        self._tiers = [tier for tier in board.tiers if tier.reads]
        self._prefill_rate = prefill_rate
        self._job_frames = max(READ_JOB_BYTES // board.shared.frame_bytes, 1)
        self._all: dict[ReqContext, _Prefetch] = {}
        self._new: dict[_Prefetch, None] = {}
        self._awaiting_room: dict[_Prefetch, None] = {}
        self._held_frames = 0

    def add(self, tracked: Tracked) -> None:
        params = tracked.context.kv_transfer_params
        tiers = [tier for tier in self._tiers if may_load_from(params, tier.locality)]
        if self._tiers and not tiers:
            tracked.outcome.setbacks.append(Stretch(Reason.REQUEST_LIMIT, UNLIMITED))
        if tiers and tracked.max_load_tokens and not tracked.request.skip_reading_external_kv:
            prefetch = _Prefetch(tracked, replace(tracked.context), tiers)
            self._all[tracked.context] = prefetch
            self._new[prefetch] = None

    def remove(self, context: ReqContext) -> None:
        """The request has its blocks, or has ended. Reads under way still fill RAM."""
        if prefetch := self._all.pop(context, None):
            self._settle(prefetch)
            self._held_frames -= prefetch.frames
            self._shared.cache.finish(prefetch.context)

    def note_setbacks(self, tracked: Tracked) -> None:
        """The request goes on now. Say why it gets no more from the tiers."""
        if (prefetch := self._all.get(tracked.context)) is None:
            return
        if prefetch.stage is _Stage.AWAITING_ROOM:
            self._note(prefetch, Reason.TOO_SLOW, self._best_end(prefetch))
        elif prefetch.stage is _Stage.PROBING:
            self._note(prefetch, Reason.TOO_SLOW, prefetch.limit)
        if self._board.dense and self._board.sparse:
            reach = max((held.dense_end for held in prefetch.holdings.values()), default=0)
            if reach > self._best_end(prefetch):
                self._note(prefetch, Reason.NO_RESUME_POINT, reach)
        if prefetch.has_fault:
            self._note(prefetch, Reason.TIER_FAULT, prefetch.limit)

    def _note(self, prefetch: _Prefetch, reason: Reason, chunks: int) -> None:
        prefetch.tracked.outcome.setbacks.append(
            Stretch(reason, chunks * self._layout.chunk_tokens)
        )

    def restart(self) -> None:
        for prefetch in list(self._all.values()):
            self.remove(prefetch.tracked.context)
            prefetch.tracked.outcome = Outcome()
            self.add(prefetch.tracked)

    def is_undecided(self, tracked: Tracked) -> bool:
        """Whether a tier may yet help. Once reads are sent, RAM's own answer says so."""
        prefetch = self._all.get(tracked.context)
        if prefetch is None:
            return False
        if prefetch.stage is _Stage.NEW:
            self._probe(prefetch)
        return prefetch.stage is not _Stage.SETTLED

    def plan_step(self) -> None:
        for prefetch in list(self._new):
            self._probe(prefetch)
        while self._awaiting_room and self._read(next(iter(self._awaiting_room))):
            pass

    def _settle(self, prefetch: _Prefetch) -> None:
        prefetch.stage = _Stage.SETTLED
        self._new.pop(prefetch, None)
        self._awaiting_room.pop(prefetch, None)

    def _in_ram(self, prefetch: _Prefetch) -> tuple[int, int]:
        """In chunks: how far the request can resume, and how far its attention KV reaches."""
        keys, size = prefetch.tracked.keys, self._layout.chunk_tokens
        answers = [manager.lookup(keys, prefetch.context) for manager in self._board.managers]
        dense_end = len(keys)
        for manager in self._board.dense:
            blocks = (answers[manager.group.index] + bytes([Answer.MISS])).index(Answer.MISS)
            dense_end = min(dense_end, blocks * manager.group.block_tokens // size)
        return longest_expected(self._layout, answers, 0, prefetch.limit * size) // size, dense_end

    def _probe(self, prefetch: _Prefetch) -> None:
        shared, tracked = self._shared, prefetch.tracked
        keys = shared.keys(tracked)
        tokens = tracked.request.num_tokens - 1
        if tracked.max_load_tokens < tokens:
            tokens = min(tokens, self._on_device(tracked) + tracked.max_load_tokens)
        chunks = tokens // self._layout.chunk_tokens
        prefetch.limit = min(chunks, len(keys), shared.cache.capacity_chunks)
        self._settle(prefetch)
        hit, dense_end = self._in_ram(prefetch)
        if hit >= prefetch.limit:
            return
        prefetch.stage = _Stage.PROBING
        prefetch.unanswered = set(prefetch.tiers)
        task = Probe(len(keys), dense_end, range(hit + 1, prefetch.limit + 1))
        for tier in prefetch.tiers:
            job = _ProbeJob(self._board, tier, self, tracked.context, prefetch.context)
            self._board.send(job, keys, adapter_of(tracked.request), task)

    def _on_device(self, tracked: Tracked) -> int:
        return int(self._shared.device.get_num_cached_tokens(tracked.request))

    def probed(
        self, owner: ReqContext, context: ReqContext, tier: TierState, holdings: Holdings | None
    ) -> None:
        prefetch = self._all.get(owner)
        if not prefetch or prefetch.context is not context or prefetch.stage is not _Stage.PROBING:
            return
        prefetch.unanswered.remove(tier)
        if holdings is not None:
            prefetch.holdings[tier] = holdings
        else:
            prefetch.has_fault = True
        if prefetch.unanswered:
            # Slower tiers need not be waited for if the faster ones have everything.
            first = min(tier.position for tier in prefetch.unanswered)
            faster = [h for tier, h in prefetch.holdings.items() if tier.position < first]
            if max((_end(h, prefetch.limit) for h in faster), default=0) < prefetch.limit:
                return
        self._settle(prefetch)
        if self._best_end(prefetch) > self._in_ram(prefetch)[0]:
            prefetch.stage = _Stage.AWAITING_ROOM
            self._awaiting_room[prefetch] = None

    def _best_end(self, prefetch: _Prefetch) -> int:
        return max((_end(h, prefetch.limit) for h in prefetch.holdings.values()), default=0)

    def _read(self, prefetch: _Prefetch) -> bool:
        """Send the reads, or drop the idea. Returns False if they must wait for room."""
        shared, cache, tracked = self._shared, self._shared.cache, prefetch.tracked
        size, end = self._layout.chunk_tokens, self._best_end(prefetch)
        frames = cache.frames_to_lease(tracked.keys, end)
        if self._held_frames and self._held_frames + frames > cache.pool.total * _QUEUED_SHARE:
            return False
        if not cache.has_room_to_lease(frames):
            return False
        self._settle(prefetch)
        hit, dense_end = self._in_ram(prefetch)
        on_device = self._on_device(tracked) // size
        gain = end - max(hit, on_device)
        if gain <= 0:
            return True
        pieces = self._pieces(prefetch, max(dense_end, on_device), end)
        reads = [(p.tier.read_rate, len(p.blocks) * self._block_frames(p.manager)) for p in pieces]
        if shared.settings.load_or_recompute and is_load_too_slow(
            reads, self._prefill_rate, gain * size, cache.now
        ):
            self._note(prefetch, Reason.TOO_SLOW, end)
            return True
        cache.lease_for_filling(tracked.keys, end, prefetch.context)
        prefetch.frames = frames
        self._held_frames += frames
        tracked.outcome.reads = self._sources(pieces, range(max(hit, on_device) * size, end * size))
        for tier, manager, blocks, extent in pieces:
            for slots in manager.prepare_store(tracked.keys, blocks, prefetch.context):
                job = _ReadJob(self._board, tier, slots, prefetch, end * size)
                task = Read(part_of(slots, extent))
                self._board.send(job, tracked.keys, adapter_of(tracked.request), task)
        return True

    def _sources(self, pieces: list[_Piece], gain: range) -> list[tuple[str, range]]:
        """Attention KV counts for its tier. Without any, the window or state gets the credit."""
        sources = [
            (tier.label, range(blocks.start * size, blocks.stop * size))
            for tier, manager, blocks, _ in pieces
            if manager in self._board.dense[:1] and (size := manager.group.block_tokens)
        ]
        return sources or [(piece.tier.label, gain) for piece in pieces[:1]]

    def _block_frames(self, manager: OffloadingManager) -> int:
        return self._shared.cache.shapes[manager.group.index].block_frames

    def _pieces(self, prefetch: _Prefetch, start: int, end: int) -> list[_Piece]:
        """Each stretch of attention KV from the fastest tier that has it, then the windows."""
        shapes, size = self._shared.cache.shapes, self._layout.chunk_tokens
        holdings = [(t, prefetch.holdings[t]) for t in self._tiers if t in prefetch.holdings]
        pieces = []
        by_bytes = self._job_frames // max(s.chunk_blocks * s.block_frames for s in shapes)
        by_count = max((end - start) // _PARALLEL_JOBS, _FEWEST_JOB_CHUNKS)
        job_chunks = max(min(by_bytes, by_count), (end - start) // _MOST_JOBS)
        for tier, held in holdings if self._board.dense else ():
            step = max(job_chunks // tier.span, 1) * tier.span
            while start < (reach := min(held.dense_end, end)):
                stop = min((start // step + 1) * step, reach)
                for manager in self._board.dense:
                    n = shapes[manager.group.index].chunk_blocks
                    blocks = range(start * n, stop * n)
                    pieces.append(_Piece(tier, manager, blocks, range(held.dense_end * n)))
                start = stop
        for manager in self._board.sparse:
            tier = next(tier for tier, held in holdings if held.points and end in held.points)
            needed = manager.group.needed_blocks(end * size)
            pieces.append(_Piece(tier, manager, needed, needed))
        return pieces


def _end(holdings: Holdings, limit: int) -> int:
    reach = min(holdings.dense_end, limit)
    if holdings.points is None:
        return reach
    return max((point for point in holdings.points if point <= reach), default=0)


class _ProbeJob(TierJob):
    def __init__(
        self,
        board: TierBoard,
        tier: TierState,
        prefetches: Prefetches,
        owner: ReqContext,
        context: ReqContext,
    ) -> None:
        super().__init__(board, tier)
        self._prefetches = prefetches
        self._contexts = owner, context

    def finish(self, success: bool) -> None:
        self.count(success)
        found = [detail.holdings for detail in self.details if detail.holdings is not None]
        on_all_ranks = None
        if success and found and len(found) == len(self.details):
            on_all_ranks = reduce(Holdings.shared_with, found)
        self._prefetches.probed(*self._contexts, self.tier, on_all_ranks)


class _ReadJob(TierJob):
    def __init__(
        self, board: TierBoard, tier: TierState, slots: Slots, prefetch: _Prefetch, end_tokens: int
    ) -> None:
        super().__init__(board, tier, [slots])
        self._context = prefetch.context
        self._outcome, self._end_tokens = prefetch.tracked.outcome, end_tokens
        self._origin = board.shared.origin(prefetch.tracked)

    def finish(self, success: bool) -> None:
        shared, (slots,) = self.board.shared, self.slots
        self.count(success, metrics.TIER_READ)
        if bad := sum(detail.progress.bad_records for detail in self.details):
            shared.tally.add(self.tier.metric(metrics.TIER_BAD_RECORDS), bad)
        verified = min((d.progress.blocks for d in self.details), default=0) if success else 0
        if verified:
            frames = len(slots.frames) * verified / len(slots.blocks)
            self.tier.read_rate.add(frames, max(self.seconds), shared.cache.now)
        if verified < len(slots.blocks):
            self._outcome.setbacks.append(Stretch(Reason.TIER_FAULT, self._end_tokens))
        shared.note_stored(self._origin, slots, verified)
        self.board.managers[slots.group].complete_store(slots, self._context, written=verified)
