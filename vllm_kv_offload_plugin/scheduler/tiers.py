"""Tells the tiers' planners what happens in the engine, and collects their orders."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from ..cache.costs import Rate
from ..cache.ram import Ram
from ..config import Settings
from ..jobs import JobTable
from ..logs import ThrottledWarning
from ..messages import NO_ORDERS, Orders
from ..observe.accounting import Accounting
from ..tiering.backup import Backups
from ..tiering.link import TierLink
from ..tiering.prefetch import Prefetches
from ..tiering.reads import Reads
from ..tiering.returns import Returns
from ..tiering.tasks import TierOrder
from ..tiering.writes import Writer
from ..vllm.protocols import Block, Step
from .long_prompts import LongPrompts
from .requests import Tracked
from .resume_points import ResumePoints

# A step with fewer prompt tokens than this says little about the rate of prefill.
_SMALLEST_PREFILL = 32
# Of lookup_timeout_s, for a prefill engine's writes. The rest is for reading what has come.
_AWAITED_SHARE = 0.5

_warn = ThrottledWarning()


class Tiers:
    def __init__(
        self,
        links: Sequence[TierLink],
        outbox: list[TierOrder],
        jobs: JobTable,
        settings: Settings,
        ram: Ram,
        points: ResumePoints,
        reads: Reads,
        writers: Sequence[Writer],
        long_prompts: LongPrompts | None,
    ) -> None:
        self._links, self._outbox, self._ram, self._points = links, outbox, ram, points
        self._jobs, self._reads, self._long = jobs, reads, long_prompts
        self._prefill_rate = Rate(memory=0.9)
        self.prefetches = Prefetches(
            [link for link in links if link.traits.reads],
            ram,
            reads,
            self._prefill_rate if settings.load_or_recompute else None,
            settings.tier_min_tokens if settings.load_or_recompute else 0,
            lambda: long_prompts is not None and long_prompts.is_usable,
            settings.lookup_timeout_s * _AWAITED_SHARE,
        )
        self._returns = Returns({link.traits.locality for link in links})
        self._backups = Backups(writers, ram, settings.transfer_timeout_s)
        self._prefilling: dict[str, Tracked] = {}
        self._steps: deque[tuple[float, int]] = deque(maxlen=64)
        self._last_step_end = 0.0

    def stream_in(
        self, tracked: Tracked, hit: range, targets: Sequence[tuple[range, Sequence[Block]]]
    ) -> None:
        assert self._long is not None
        fetch, portions = self.prefetches.to_stream(tracked.context, hit)
        self._long.loads.start(tracked.context, fetch, portions, targets)

    def allocated(self, tracked: Tracked) -> None:
        self.prefetches.remove(tracked.context)
        if self._backups.wants_prompt(tracked.context):
            self._prefilling[tracked.context.req_id] = tracked

    def preempted(self, tracked: Tracked) -> None:
        self._prefilling.pop(tracked.context.req_id, None)

    def answered(self, tracked: Tracked) -> None:
        """A request is finishing, and still has the blocks of all that it has computed."""
        request = tracked.request
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        self._stream_out(tracked, processed, processed)

    def _stream_out(self, tracked: Tracked, tokens: int, resumed_tokens: int) -> bool:
        """Returns whether so many tokens are too long for RAM to back up."""
        if not (self._long and (end := self._long.storable_chunks(tracked, tokens))):
            return False
        if claimed := self._backups.claim(tracked, end, time.time_ns()):
            point = min(end, resumed_tokens // self._ram.layout.chunk_tokens)
            self._long.store(tracked, *claimed, point)
        return True

    def finished(self, tracked: Tracked, stored_chunks: int) -> None:
        if self._long:
            self._long.loads.cancel(tracked.context)
        if self._links:
            self.prefetches.remove(tracked.context)
            self.preempted(tracked)
            self._backups.add(tracked, stored_chunks, self._points.chosen(tracked), time.time_ns())
            self._backups.forget(tracked.context)
            in_s = tracked.hints.returns_in_s or math.inf
            is_due = in_s < math.inf and stored_chunks and tracked.loadable_tokens(0)
            if is_due and not self._returns.add(tracked, in_s, self._ram.now):
                _warn("Too many conversations are due to return. Some won't be fetched early.")

    def before_stores(self, may_use_tiers: bool) -> None:
        """Hand what has landed in RAM to the tiers, before new stores can evict it.

        While they keep up, RAM declines nothing: it takes even what it would not keep, in transit.
        """
        if self._links and may_use_tiers:
            self._backups.send_ready()
            self._ram.take_everything(self._backups.has_room)

    def plan_step(self, step: Step, may_use_tiers: bool) -> Orders:
        if not self._links:
            return NO_ORDERS
        scheduled, total = step.num_scheduled_tokens, step.total_num_scheduled_tokens
        drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        is_prefill = total - len(scheduled) - drafts >= _SMALLEST_PREFILL
        self._steps.append((self._ram.now, total * is_prefill))
        self._reads.plan_step(may_read=may_use_tiers)
        if not may_use_tiers:
            self._backups.clear()
        else:
            self._plan_reads_and_writes(scheduled)
        loads, stores = self._long.plan_step() if self._long else ((), ())
        if not (loads or stores or self._outbox):
            return NO_ORDERS
        orders = Orders(loads, stores, self._outbox[:])
        self._outbox.clear()
        return orders

    def _plan_reads_and_writes(self, scheduled: Mapping[str, int]) -> None:
        self.prefetches.plan_step()
        self.prefetches.add_early(self._returns.take_due(self._ram.now))
        for request_id in [i for i in self._prefilling if i in scheduled]:
            request = self._prefilling[request_id].request
            if request.num_computed_tokens + scheduled[request_id] >= request.num_prompt_tokens:
                self._back_up_prompt(self._prefilling.pop(request_id))

    def _back_up_prompt(self, tracked: Tracked) -> None:
        """Even if RAM had all of it: the tiers may lack it, and must learn of its use."""
        request = tracked.request
        if self._stream_out(
            tracked, request.num_prompt_tokens, self._points.reusable_tokens(request)
        ):
            return
        tokens = min(request.num_prompt_tokens, tracked.max_offload_tokens)
        end = min(tokens // self._ram.layout.chunk_tokens, len(tracked.current_keys()))
        self._backups.add(tracked, end, self._points.chosen(tracked), time.time_ns())

    def end_step(self, clock: Callable[[], float]) -> None:
        if self._steps:
            (planned_at, tokens), now = self._steps.popleft(), clock()
            if tokens:  # Steps overlap with async scheduling and PP.
                self._prefill_rate.add(tokens, now - max(planned_at, self._last_step_end), now)
            self._last_step_end = now

    @property
    def is_busy(self) -> bool:
        return (
            self._backups.is_busy or self._reads.is_busy or bool(self._long and self._long.is_busy)
        )

    def reset(self, accounting: Accounting) -> None:
        for request in self.prefetches.remove_all():
            self.prefetches.add(request, accounting.open(request.context))
        self._backups.clear()
        self._returns.clear()
        if self._long:
            self._long.reset()
