"""Tells the tiers' planners what happens in the engine, and collects their orders."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from ... import storage
from ...cache.costs import Rate
from ...cache.ram import Ram
from ...config import Settings
from ...jobs import JobTable
from ...logs import ThrottledWarning
from ...observe.accounting import Accounting
from ...observe.events import Events
from ...observe.metrics import Tally
from ...storage.format.grid import span_chunks
from ...storage.tier import Tier
from ...tiering.backup import Backups
from ...tiering.link import TierLink, TierTraits
from ...tiering.prefetch import Prefetches
from ...tiering.reads import Reads
from ...tiering.returns import Returns
from ...tiering.tasks import TierOrder
from ..vllm.protocols import Step
from .requests import Tracked

# A step with fewer prompt tokens than this says little about the rate of prefill.
_SMALLEST_PREFILL = 32

_warn = ThrottledWarning()


class Tiers:
    def __init__(
        self,
        tiers: Sequence[Tier],
        settings: Settings,
        ram: Ram,
        frame_bytes: int,
        jobs: JobTable,
        tally: Tally,
        events: Events | None,
    ) -> None:
        self._ram = ram
        self._weights_are_fixed = settings.weights_are_fixed
        self._outbox: list[TierOrder] = []
        self._links = [
            TierLink(_traits(position, tier, ram), jobs, tally, self._outbox)
            for position, tier in enumerate(tiers)
        ]
        self._prefill_rate = Rate(memory=0.9)
        self.prefetches = Prefetches(
            [link for link in self._links if link.traits.reads],
            ram,
            Reads(ram, frame_bytes),
            self._prefill_rate if settings.load_or_recompute else None,
        )
        self._returns = Returns({link.traits.locality for link in self._links})
        writable = [link for link in self._links if link.traits.writes]
        self._backups = Backups(writable, ram, events, settings.transfer_timeout_s)
        self._prefilling: dict[str, Tracked] = {}
        self._steps: deque[tuple[float, int]] = deque(maxlen=64)
        self._last_step_end = 0.0
        self._awaits_new_weights = False
        self._weights_may_differ = False

    def may_yet_help(self, tracked: Tracked) -> bool:
        """Part of each lookup."""
        if self._awaits_new_weights:
            # A reset comes before the new weights. A lookup shows that the engine serves again.
            self._awaits_new_weights, self._weights_may_differ = False, True
        return self.prefetches.is_undecided(tracked.context)

    def allocated(self, tracked: Tracked) -> None:
        self.prefetches.remove(tracked.context)
        if self._backups.wants_prompt(tracked.context):
            self._prefilling[tracked.context.req_id] = tracked

    def preempted(self, tracked: Tracked) -> None:
        self._prefilling.pop(tracked.context.req_id, None)

    def finished(self, tracked: Tracked, stored_chunks: int, points: Sequence[int]) -> None:
        if self._links:
            self.prefetches.remove(tracked.context)
            self.preempted(tracked)
            self._backups.add(tracked, stored_chunks, points, time.time_ns())
            self._backups.forget(tracked.context)
            in_s = tracked.hints.returns_in_s or math.inf
            is_due = in_s < math.inf and stored_chunks and tracked.loadable_tokens(0)
            if is_due and not self._returns.add(tracked, in_s, self._ram.now):
                _warn("Too many conversations are due to return. Some won't be fetched early.")

    def before_stores(self) -> None:
        """Hand what has landed in RAM to the tiers, before new stores can evict it.

        While they keep up, RAM declines nothing: it takes even what it would not keep, in transit.
        """
        if self._links and not self._awaits_new_weights:
            self._backups.send_ready()
            self._ram.take_everything(self._backups.has_room)

    def plan_step(
        self, step: Step, points_of: Callable[[Tracked], Sequence[int]]
    ) -> tuple[list[TierOrder], bool]:
        """The step's orders, and whether workers must first fingerprint their weights again."""
        if not self._links:
            return [], False
        scheduled, total = step.num_scheduled_tokens, step.total_num_scheduled_tokens
        drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        is_prefill = total - len(scheduled) - drafts >= _SMALLEST_PREFILL
        self._steps.append((self._ram.now, total * is_prefill))
        if self._awaits_new_weights:
            self._backups.clear()
            return [], False
        self.prefetches.plan_step()
        self.prefetches.add_early(self._returns.take_due(self._ram.now))
        for request_id in [i for i in self._prefilling if i in scheduled]:
            request = self._prefilling[request_id].request
            if request.num_computed_tokens + scheduled[request_id] >= request.num_prompt_tokens:
                tracked = self._prefilling.pop(request_id)
                self._back_up_prompt(tracked, points_of(tracked))
        orders = self._outbox[:]
        self._outbox.clear()
        weights_may_differ, self._weights_may_differ = self._weights_may_differ, False
        return orders, weights_may_differ

    def _back_up_prompt(self, tracked: Tracked, points: Sequence[int]) -> None:
        """Even if RAM had all of it: the tiers may lack it, and must learn of its use."""
        tokens = min(tracked.request.num_prompt_tokens, tracked.max_offload_tokens)
        end = min(tokens // self._ram.layout.chunk_tokens, len(tracked.current_keys()))
        self._backups.add(tracked, end, points, time.time_ns())

    def end_step(self, clock: Callable[[], float]) -> None:
        if self._steps:
            (planned_at, tokens), now = self._steps.popleft(), clock()
            if tokens:  # Steps overlap with async scheduling and PP.
                self._prefill_rate.add(tokens, now - max(planned_at, self._last_step_end), now)
            self._last_step_end = now

    @property
    def is_busy(self) -> bool:
        return self._backups.is_busy

    def reset(self, accounting: Accounting) -> None:
        for request in self.prefetches.remove_all():
            self.prefetches.add(request, accounting.open(request.context))
        self._backups.clear()
        self._returns.clear()
        self._awaits_new_weights = not self._weights_are_fixed


def _traits(position: int, tier: Tier, ram: Ram) -> TierTraits:
    settings = tier.settings
    return TierTraits(
        position,
        storage.label(position, tier),
        settings.reads,
        settings.writes,
        settings.locality,
        span_chunks(ram.layout, tier.record_tokens),
        tier.record_tokens > 0,
        settings.enable_kv_events,
    )
