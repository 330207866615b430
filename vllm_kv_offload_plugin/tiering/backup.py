"""Writes what RAM holds through to the tiers: once for a prompt, and once for its answer."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..cache.context import Purpose, ReqContext
from ..cache.groups import KVGroup
from ..cache.host_cache import Slots
from ..cache.lookup import Answer, longest_expected, longest_ready
from ..cache.ram import Ram
from ..observe import metrics
from ..storage.work import Part
from .link import TierLink
from .request import TierRequest
from .writes import Owner, Writer

_LONGEST_QUEUE = 4096
_MOST_JOBS = 16
# Of RAM, for all tiers together. A job keeps its blocks from eviction; a queued entry does not.
_HELD_SHARE = 0.5
_WRITE = Purpose.TIER_WRITE


class _Entry(NamedTuple):
    """Chunks `start` to `end` of a request, which it may outlive."""

    context: ReqContext
    owner: Owner
    start: int
    end: int
    points: Sequence[int]
    expires_at: float


class Backups:
    def __init__(self, writers: Sequence[Writer], ram: Ram, timeout_s: float) -> None:
        self._ram = ram
        self._timeout_s = timeout_s
        most_frames = ram.total_frames * _HELD_SHARE / max(len(writers), 1)
        self._queues = [_Queue(writer, ram, most_frames) for writer in writers]
        self._latest: dict[ReqContext, tuple[int, int]] = {}
        """How far each request has been backed up, and its time of use."""

    def claim(self, request: TierRequest, end: int, unix_ns: int) -> tuple[Owner, range] | None:
        """What has not been backed up yet of the first `end` chunks. The caller now does that."""
        # The answer gets the prompt's time, or it would outlive its own prefix.
        start, used_ns = self._latest.get(request.context, (0, unix_ns))
        if not self._queues or end <= start:
            return None
        self._latest[request.context] = end, used_ns
        owner = Owner(request.current_keys(), request.origin(), request.adapter, used_ns)
        return owner, range(start, end)

    def add(self, request: TierRequest, end: int, points: Sequence[int], unix_ns: int) -> None:
        """Queue what is new of the first `end` chunks, and the resume `points`."""
        if claimed := self.claim(request, end, unix_ns):
            (owner, chunks), expires_at = claimed, self._ram.now + self._timeout_s
            for queue in self._queues:
                queue.add(_Entry(request.context, owner, chunks.start, end, points, expires_at))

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
            if queue.writer.auditor:
                queue.writer.auditor.plan_step()


class _Queue:
    """Each tier has its own, so that a slow one holds up no other."""

    def __init__(self, writer: Writer, ram: Ram, most_frames: float) -> None:
        self.writer = writer
        self.tier = writer.tier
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
        keys, context = entry.owner.keys, entry.context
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
        self.writer.write(entry.owner, end, parts, _CacheRoom(self, ram, slots, context))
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
                first = start * record_blocks // span if point == end else extent.stop
            elif group.is_drafter:  # The device has had only the last part of its window.
                gap = answers[group.index].rfind(Answer.MISS, extent.start, extent.stop)
                first = first if gap < 0 else (gap // record_blocks + 1) * record_blocks
            yield group, range(first, extent.stop), extent


class _CacheRoom:
    def __init__(self, queue: _Queue, ram: Ram, slots: list[Slots], context: ReqContext) -> None:
        self._queue, self._ram, self._slots, self._context = queue, ram, slots, context
        self._frames = sum(len(held.frames) for held in slots)
        queue.jobs += 1
        queue.held_frames += self._frames

    def written(self, tier: TierLink, is_whole: bool, first_missing: int) -> None:
        self._queue.jobs -= 1
        self._queue.held_frames -= self._frames
        if not is_whole:
            tier.count(metrics.TIER_DROPPED_STORES)
        for slots in self._slots:
            self._ram.tier_managers[slots.group].complete_load(slots, self._context, purpose=_WRITE)

    def quarantine(self) -> None:
        self._ram.quarantine(self._slots)

    def end_quarantine(self) -> None:
        self._ram.end_quarantine(self._slots)
