"""Is told what happens, and keeps the metrics, the KV events and the trace. It decides nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..cache.groups import Kind
from ..cache.ram import Ram
from ..cache.sizes import KVSizes
from ..config import Settings
from ..logs import logger
from ..observe import metrics
from ..observe.accounting import Accounting, Start
from ..observe.events import Event, Events
from ..observe.gauges import PoolGauges
from ..observe.routers import RouterFeed
from ..vllm.internals import ResetWatch
from ..vllm.model import Model
from ..vllm.protocols import BlockPool
from .recorder import TraceRecorder
from .requests import Tracked
from .step_times import StepTimes


class KvEvents:
    """In the form that the settings ask for."""

    def __init__(self, model: Model, settings: Settings, pool: BlockPool) -> None:
        self.source: Events | None = None
        """None if the engine publishes none."""
        self._for_routers: tuple[RouterFeed, ResetWatch] | None = None
        if not model.event_labels:
            return
        self.source = Events(
            model.layout,
            model.event_labels,
            model.hash_tokens,
            pool.num_hash_lookahead_tokens,
            settings.self_describing_kv_events or settings.router_kv_events,
        )
        if settings.router_kv_events:
            labelled = zip(model.layout.groups, model.event_labels, strict=True)
            full = {label.vllm_id for group, label in labelled if group.kind is Kind.FULL}
            self._for_routers = RouterFeed(full), ResetWatch(pool)

    def take(self) -> Sequence[Event]:
        events = self.source.take() if self.source else []
        if self._for_routers is None:
            return events
        feed, watch = self._for_routers
        return feed.reword(events, watch.was_cleared())

    @property
    def is_busy(self) -> bool:
        return self._for_routers is not None and self._for_routers[0].is_busy


class Observer:
    def __init__(
        self, ram: Ram, events: KvEvents, settings: Settings, trace_path: Path | None
    ) -> None:
        expects_hits = settings.access_mode == "readwrite"
        self._ram, self.events, self.tally = ram, events, metrics.Tally()
        self.sizes = KVSizes(ram.layout, tuple(n * ram.frame_bytes for n in ram.block_frames))
        self.gauges = PoolGauges(ram, self.tally)
        self.accounting = Accounting(ram, self.tally, logger.warning if expects_hits else None)
        self.times = StepTimes()
        self._unpriced_tokens, self._unpriced_depths = 0, 0.0
        """Hits from before the engine has computed anything, as after a restart."""
        self._recorder = None
        if trace_path:
            most_bytes = settings.record_trace_max_bytes
            self._recorder = TraceRecorder(trace_path, most_bytes, self.sizes, ram.now)

    def started(self, tracked: Tracked, hit: range, expected_tokens: int) -> None:
        """The request has got blocks for the first time. The cache has not counted it yet."""
        start = Start(
            tracked.current_keys(),
            tracked.request.num_prompt_tokens,
            hit.start,
            hit.stop,
            expected_tokens,
            tracked.loadable_tokens(hit.start),
        )
        self.accounting.started(tracked.breakdown, start)
        if self._recorder:
            self._recorder.started(tracked, self._ram.now)

    def ran(self, tracked: Tracked, computed: int) -> None:
        """The request is in a step, and starts it with so many tokens."""
        breakdown = tracked.breakdown
        if breakdown.is_final:
            return
        self.accounting.ran(breakdown, computed)
        if tokens := sum(breakdown.hits.values()):
            depth = breakdown.device + tokens / 2
            breakdown.prefill_seconds = self.times.seconds_for(tokens, depth)
            self._unpriced_tokens += tokens
            self._unpriced_depths += tokens * depth

    def finished(self, tracked: Tracked) -> None:
        if self._recorder:
            self._recorder.finished(tracked)

    def take_metrics(self, quarantined_blocks: int) -> dict[str, Any]:
        self.gauges.update(quarantined_blocks)
        tokens = self._unpriced_tokens
        if tokens and (seconds := self.times.seconds_for(tokens, self._unpriced_depths / tokens)):
            self.tally.add(metrics.SAVED_SECONDS, seconds)
            self._unpriced_tokens, self._unpriced_depths = 0, 0.0
        return self.tally.take()

    def shutdown(self) -> None:
        if self._recorder:
            self._recorder.close()
