"""Writes what RAM holds through to the tiers: once for a prompt, and once for its answer."""

import time
from collections import deque
from typing import NamedTuple

from ...cache.context import ReqContext
from ...cache.host_cache import Slots
from ...cache.keys import Keys
from ...cache.lookup import longest_expected, longest_ready
from ...storage.adapters import Adapter
from ...storage.mover import Part
from .. import metrics
from ..events import Announcer, Origin
from ..requests import Tracked
from .audit import Auditor
from .orders import Write
from .state import TierBoard, TierJob, TierState, adapter_of, part_of

_LONGEST_QUEUE = 4096
_MOST_JOBS = 16
# Of RAM, for all tiers together. A job keeps its blocks from eviction; a queued entry does not.
_HELD_SHARE = 0.5


class _Entry(NamedTuple):
    keys: Keys
    origin: Origin | None
    adapter: Adapter | None
    start: int
    end: int
    points: tuple[int, ...]
    used_ns: int
    expires_at: float


class _Queue:
    """Each tier has its own, so that a slow one holds up no other."""

    def __init__(self, board: TierBoard, tier: TierState) -> None:
        self.tier = tier
        self.auditor = None
        if tier.announces and (events := board.shared.events):
            self.auditor = Auditor(board, tier, Announcer(events, "STORAGE", tier.locality))
        self.entries: deque[_Entry] = deque()
        self.jobs = 0
        self.held_frames = 0


class Backups:
    def __init__(self, board: TierBoard) -> None:
        self._board = board
        self._shared = board.shared
        self._layout = board.shared.model.layout
        self._queues = [_Queue(board, tier) for tier in board.tiers if tier.writes]
        self._prefilling: dict[str, Tracked] = {}

    def admitted(self, tracked: Tracked) -> None:
        if self._queues and not tracked.backed_up_at_ns:
            self._prefilling[tracked.context.req_id] = tracked

    def preempted(self, tracked: Tracked) -> None:
        self._prefilling.pop(tracked.context.req_id, None)

    def finished(self, tracked: Tracked) -> None:
        self.preempted(tracked)
        self._enqueue(tracked, tracked.stored_chunks)

    @property
    def is_busy(self) -> bool:
        return any(queue.entries for queue in self._queues)

    def clear(self) -> None:
        for queue in self._queues:
            queue.entries.clear()

    def note_prompts(self, scheduled: dict[str, int]) -> None:
        for request_id in [i for i in self._prefilling if i in scheduled]:
            tracked = self._prefilling[request_id]
            request = tracked.request
            if request.num_computed_tokens + scheduled[request_id] >= request.num_prompt_tokens:
                del self._prefilling[request_id]
                # Even if RAM had all of it: the tiers may lack it, and must learn of its use.
                tokens = min(request.num_prompt_tokens, tracked.max_offload_tokens)
                self._enqueue(tracked, min(tokens // self._layout.chunk_tokens, len(tracked.keys)))

    def send_ready(self) -> None:
        for queue in self._queues:
            if queue.entries:
                self._serve(queue)
            if queue.auditor:
                queue.auditor.plan_step()

    @property
    def has_room(self) -> bool:
        """Whether some tier is up, and keeping up."""
        return any(
            q.tier.is_up and q.jobs < _MOST_JOBS and not self._is_full(q) for q in self._queues
        )

    def _is_full(self, queue: _Queue) -> bool:
        return queue.held_frames > self._shared.cache.pool.total * _HELD_SHARE / len(self._queues)

    def _enqueue(self, tracked: Tracked, end: int) -> None:
        if not self._queues or end <= tracked.backed_up_chunks:
            return
        # The answer gets the prompt's time, or it would outlive its own prefix.
        tracked.backed_up_at_ns = tracked.backed_up_at_ns or time.time_ns()
        entry = _Entry(
            tracked.keys,
            self._shared.origin(tracked),
            adapter_of(tracked.request),
            tracked.backed_up_chunks,
            end,
            tracked.chosen_points,
            tracked.backed_up_at_ns,
            self._shared.cache.now + self._shared.settings.transfer_timeout_s,
        )
        tracked.backed_up_chunks = end
        for queue in self._queues:
            if len(queue.entries) < _LONGEST_QUEUE:
                queue.entries.append(entry)
            else:
                self._drop(queue)

    def _drop(self, queue: _Queue) -> None:
        self._shared.tally.add(queue.tier.metric(metrics.TIER_DROPPED_STORES))

    def _serve(self, queue: _Queue) -> None:
        cache = self._shared.cache
        waiting: list[_Entry] = []
        while queue.entries and len(waiting) < _MOST_JOBS:
            if queue.entries[0].expires_at < cache.now:
                queue.entries.popleft()
                self._drop(queue)
            elif queue.jobs >= _MOST_JOBS or self._is_full(queue):
                break
            elif not self._send(queue, entry := queue.entries.popleft()):
                waiting.append(entry)
        queue.entries.extendleft(reversed(waiting))

    def _send(self, queue: _Queue, entry: _Entry) -> bool:
        """Returns False if the entry must wait for its stores to land in RAM."""
        board, layout, size = self._board, self._layout, self._layout.chunk_tokens
        context = ReqContext("backup")
        answers = [manager.lookup(entry.keys, context) for manager in board.managers]
        end = longest_ready(layout, answers, 0, entry.end * size) // size
        wanted = [point for point in (*entry.points, end) if entry.start < point <= end]
        ready = {point: longest_ready(layout, answers, 0, point * size) for point in wanted}
        for point, tokens in (ready | {entry.end: end * size}).items():
            if longest_expected(layout, answers, 0, point * size) > tokens:
                return False
        points = [point for point, tokens in ready.items() if tokens == point * size]
        if not points:
            return True  # RAM never took it, or has dropped it already.
        self._shared.cache.lease(entry.keys, end, context)
        span, slots, parts = queue.tier.span, [], []
        for point in points:
            for manager in board.managers:
                blocks = extent = manager.group.needed_blocks(point * size)
                if manager in board.dense:
                    # A shorter point needs only its own last record, if that ends off the grid.
                    first = (entry.start if point == end else point) // span * span
                    blocks = extent[first * size // manager.group.block_tokens :]
                if blocks and (held := manager.prepare_load(entry.keys, blocks, context)):
                    slots.append(held)
                    parts.append(part_of(held, extent))
        self._shared.cache.finish(context)
        job = _WriteJob(board, queue, slots, context, entry, parts)
        board.send(job, entry.keys, entry.adapter, Write(parts, entry.used_ns))
        return True


class _WriteJob(TierJob):
    def __init__(
        self,
        board: TierBoard,
        queue: _Queue,
        slots: list[Slots],
        context: ReqContext,
        entry: _Entry,
        parts: list[Part],
    ) -> None:
        super().__init__(board, queue.tier, slots)
        self._queue = queue
        self._entry, self._parts = entry, parts
        self._context = context
        self._frames = sum(len(held.frames) for held in slots)
        queue.jobs += 1
        queue.held_frames += self._frames

    def finish(self, success: bool) -> None:
        self._queue.jobs -= 1
        self._queue.held_frames -= self._frames
        self.count(success, metrics.TIER_WRITE)
        if not success or any(detail.progress.dropped_records for detail in self.details):
            self.board.shared.tally.add(self.tier.metric(metrics.TIER_DROPPED_STORES))
        elif self._queue.auditor and self._entry.origin:
            self._queue.auditor.written(self._entry.origin, self._entry.adapter, self._parts)
        for slots in self.slots:
            self.board.managers[slots.group].complete_load(slots, self._context)
