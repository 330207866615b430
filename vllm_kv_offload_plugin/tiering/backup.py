"""Writes what RAM holds through to the tiers: once for a prompt, and once for its answer."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..cache.context import Purpose, ReqContext
from ..cache.groups import KVGroup
from ..cache.host_cache import Slots
from ..cache.keys import Keys
from ..cache.lookup import Answer, longest_expected, longest_ready
from ..cache.ram import Ram
from ..observe import metrics
from ..observe.events import Announcer, Events, Origin
from ..storage.work import Adapter, Part
from .audit import Auditor
from .link import TierJob, TierLink
from .request import TierRequest
from .tasks import Write

_LONGEST_QUEUE = 4096
_MOST_JOBS = 16
# Of RAM, for all tiers together. A job keeps its blocks from eviction; a queued entry does not.
_HELD_SHARE = 0.5
_WRITE = Purpose.TIER_WRITE


class _Entry(NamedTuple):
    """Chunks `start` to `end` of a request, which it may outlive."""

    context: ReqContext
    keys: Keys
    origin: Origin | None
    adapter: Adapter | None
    start: int
    end: int
    points: Sequence[int]
    used_ns: int
    expires_at: float


class Backups:
    def __init__(
        self, tiers: Sequence[TierLink], ram: Ram, events: Events | None, timeout_s: float
    ) -> None:
        self._ram = ram
        self._timeout_s = timeout_s
        most_frames = ram.total_frames * _HELD_SHARE / max(len(tiers), 1)
        self._queues = [_Queue(tier, ram, events, most_frames) for tier in tiers]
        self._latest: dict[ReqContext, _Entry] = {}

    def add(self, request: TierRequest, end: int, points: Sequence[int], unix_ns: int) -> None:
        """Queue what has not been queued yet of the first `end` chunks, and the resume `points`."""
        earlier = self._latest.get(request.context)
        start = earlier.end if earlier else 0
        if not self._queues or end <= start:
            return
        entry = self._latest[request.context] = _Entry(
            request.context,
            request.current_keys(),
            request.origin(),
            request.adapter,
            start,
            end,
            points,
            # The answer gets the prompt's time, or it would outlive its own prefix.
            earlier.used_ns if earlier else unix_ns,
            self._ram.now + self._timeout_s,
        )
        for queue in self._queues:
            queue.add(entry)

    def wants_prompt(self, context: ReqContext) -> bool:
        return bool(self._queues) and context not in self._latest

    def forget(self, context: ReqContext) -> None:
        self._latest.pop(context, None)

    @property
    def is_busy(self) -> bool:
        return any(queue.entries for queue in self._queues)

    @property
    def has_room(self) -> bool:
        """Whether some tier is up, and keeping up."""
        return any(queue.tier.is_up and not queue.is_full for queue in self._queues)

    def clear(self) -> None:
        for queue in self._queues:
            queue.entries.clear()

    def send_ready(self) -> None:
        for queue in self._queues:
            if queue.entries:
                queue.serve()
            if queue.auditor:
                queue.auditor.plan_step()


class _Queue:
    """Each tier has its own, so that a slow one holds up no other."""

    def __init__(self, tier: TierLink, ram: Ram, events: Events | None, most_frames: float) -> None:
        self.tier = tier
        self.auditor = None
        if tier.traits.announces and events:
            announcer = Announcer(events, "STORAGE", tier.traits.locality)
            self.auditor = Auditor(tier, ram, announcer)
        self.entries: deque[_Entry] = deque()
        self.jobs = 0
        self.held_frames = 0
        self._ram = ram
        self._most_frames = most_frames

    @property
    def is_full(self) -> bool:
        return self.jobs >= _MOST_JOBS or self.held_frames > self._most_frames

    def add(self, entry: _Entry) -> None:
        if len(self.entries) < _LONGEST_QUEUE:
            self.entries.append(entry)
        else:
            self.tier.count(metrics.TIER_DROPPED_STORES)

    def serve(self) -> None:
        waiting: list[_Entry] = []
        while self.entries and len(waiting) < _MOST_JOBS:
            if self.entries[0].expires_at < self._ram.now:
                self.entries.popleft()
                self.tier.count(metrics.TIER_DROPPED_STORES)
            elif self.is_full:
                break
            elif not self._send(entry := self.entries.popleft()):
                waiting.append(entry)
        self.entries.extendleft(reversed(waiting))

    def _send(self, entry: _Entry) -> bool:
        """Returns False if the entry must wait for its stores to land in RAM."""
        ram, layout, size = self._ram, self._ram.layout, self._ram.layout.chunk_tokens
        keys, context = entry.keys, entry.context
        answers = ram.tier_answers(keys, context, _WRITE)
        end = longest_ready(layout, answers, 0, entry.end * size) // size
        wanted = [point for point in (*entry.points, end) if entry.start < point <= end]
        ready = {point: longest_ready(layout, answers, 0, point * size) for point in wanted}
        for point, tokens in (ready | {entry.end: end * size}).items():
            if longest_expected(layout, answers, 0, point * size) > tokens:
                return False
        points = [point for point, tokens in ready.items() if tokens == point * size]
        if not points:
            return True  # RAM never took it, or has dropped it already.
        ram.hold(keys, end, context, _WRITE)
        slots, parts = [], []
        for point in points:
            for group, blocks, extent in self._blocks(answers, point, entry.start, end):
                manager = ram.tier_managers[group.index]
                if blocks and (held := manager.prepare_load(keys, blocks, context, purpose=_WRITE)):
                    slots.append(held)
                    parts.append(Part(held.group, held.blocks, held.frames, extent))
        ram.let_go(context, _WRITE)
        job = _WriteJob(self, ram, slots, entry, parts)
        self.tier.send(job, keys, entry.adapter, Write(parts, entry.used_ns))
        return True

    def _blocks(
        self, answers: Sequence[bytes], point: int, start: int, end: int
    ) -> Iterator[tuple[KVGroup, range, range]]:
        """For each group, the blocks to write for a resume point, and all that the point needs."""
        layout, span = self._ram.layout, self.tier.traits.span
        for group in layout.groups:
            extent = group.needed_blocks(point * layout.chunk_tokens)
            record_blocks, first = span * layout.chunk_tokens // group.block_tokens, extent.start
            if not group.is_sparse:
                # The records for `end` serve an earlier point too, unless it lies inside one. With
                # records of 16 chunks, a point at 40 needs a short record of chunks 32 to 40.
                first = (start if point == end else point) // span * record_blocks
            elif group.is_drafter:  # The device has had only the last part of its window.
                gap = answers[group.index].rfind(Answer.MISS, extent.start, extent.stop)
                first = first if gap < 0 else (gap // record_blocks + 1) * record_blocks
            yield group, range(first, extent.stop), extent


class _WriteJob(TierJob):
    def __init__(
        self, queue: _Queue, ram: Ram, slots: list[Slots], entry: _Entry, parts: list[Part]
    ) -> None:
        super().__init__(queue.tier)
        self._queue, self._ram, self._slots = queue, ram, slots
        self._entry, self._parts = entry, parts
        self._frames = sum(len(held.frames) for held in slots)
        queue.jobs += 1
        queue.held_frames += self._frames

    def finish(self, success: bool) -> None:
        queue, entry = self._queue, self._entry
        queue.jobs -= 1
        queue.held_frames -= self._frames
        self.tier.ended(self, success, metrics.TIER_WRITE)
        if not success or any(detail.progress.dropped_records for detail in self.details):
            self.tier.count(metrics.TIER_DROPPED_STORES)
        elif queue.auditor and entry.origin:
            queue.auditor.written(entry.origin, entry.adapter, self._parts)
        for slots in self._slots:
            self._ram.tier_managers[slots.group].complete_load(slots, entry.context, purpose=_WRITE)

    def quarantine(self) -> None:
        self._ram.quarantine(self._slots)

    def end_quarantine(self) -> None:
        self._ram.end_quarantine(self._slots)
