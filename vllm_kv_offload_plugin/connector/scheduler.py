"""The scheduler half: follows each request through vLLM's hooks. It decides, and never blocks."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from ..cache.retention import Retentions
from ..spec import OffloadingSpec
from ..storage.tier import Tier
from . import hints, metrics
from .accounting import Accounting
from .gauges import PoolGauges
from .jobs import PoolJob
from .loads import Loads
from .messages import NO_ORDERS, POOL_JOB, Handshake, Orders, Reports
from .model import Model
from .recorder import TraceRecorder
from .requests import Tracked
from .starvation import Starvation
from .state import create_shared
from .stores import Stores
from .tiers.scheduler import TierScheduler
from .withdrawn import WithdrawnSteps


class SchedulerHalf:
    def __init__(
        self,
        spec: OffloadingSpec,
        model: Model,
        device: Any,
        handshakes: Sequence[Handshake],
        tiers: Sequence[Tier],
        recorder: TraceRecorder | None,
        clock: Callable[[], float],
    ) -> None:
        settings = spec.settings
        self.shared = create_shared(spec, model, device, handshakes[0])
        self._clock = clock
        self._recorder = recorder
        self._retentions = Retentions(self.shared.cache, settings.max_retained_share)
        self._requests: dict[str, Tracked] = {}
        self._loads = Loads(self.shared)
        self._stores = Stores(self.shared)
        self._starvation = Starvation(self.shared)
        self._tiers = TierScheduler(tiers, self.shared)
        self._withdrawn = WithdrawnSteps(model, device.block_pool) if model.has_priorities else None
        self._pool_job = PoolJob() if settings.async_init else None
        if self._pool_job:
            self.shared.ledger.add(self._pool_job, POOL_JOB)
        self._accounting = Accounting(self.shared, {t.label: t.locality for t in self._tiers.tiers})
        self._gauges = PoolGauges(self.shared)
        self._gauges.log_start(handshakes)

    def add_request(self, request: Any) -> None:
        tracked = Tracked.of(request, self.shared.settings.priority_range)
        if self._pool_job and not self._pool_job.is_done:
            tracked.max_load_tokens = tracked.max_offload_tokens = 0
        elif self.shared.settings.access_mode == "read":
            tracked.max_offload_tokens = 0
        elif self.shared.settings.access_mode == "write":
            tracked.max_load_tokens = 0
        self._requests[request.request_id] = tracked
        hints.apply_releases(self._retentions, tracked)
        self._tiers.add_request(tracked)

    def may_load(self, request: Any) -> bool:
        return bool(self._loads.peek(self._requests[request.request_id]))

    def lookup(self, request: Any, device_tokens: int) -> int | None:
        tracked = self._requests[request.request_id]
        self.shared.cache.now = self._clock()
        if tracked.admitted and not tracked.has_run:
            # A load has failed, maybe another connector's. vLLM would count its reservation
            # against a second load, for ever if the two don't fit together.
            tracked.max_load_tokens = 0
            if not tracked.is_counted:
                self._accounting.load_failed(tracked)
        # A failed load, or a reset of running requests, takes its blocks without another notice.
        self._release(tracked)
        if self.shared.pins.quarantined_blocks and self._starvation.steps_aside(tracked):
            return None
        tokens = self._loads.lookup(tracked, device_tokens, self._tiers.may_yet_help(tracked))
        if tokens and self._starvation.load_never_fits(tracked):
            tokens = 0
        if tokens is not None:
            self._stores.choose_resume_points(tracked, device_tokens + tokens)
        return tokens

    def allocated(self, request: Any, tables: Sequence[Sequence[Any]], load_tokens: int) -> None:
        """Called when a request gets its blocks, and again when its load has ended."""
        shared, tracked = self.shared, self._requests[request.request_id]
        if tracked.admitted:
            self._loads.forget_load(tracked)
            return
        tracked.admitted, tracked.had_its_turn, tracked.offered_since = True, False, None
        if tracked.admitted_at is None:
            tracked.admitted_at = shared.cache.now
            self._tiers.note_setbacks(tracked)
            self._accounting.admitted(tracked, load_tokens)
        self._loads.stop_waiting(tracked)
        keys = shared.keys(tracked)
        sightings = [manager.touch(keys, tracked.context) for manager in shared.managers]
        sighting = min(sightings, key=lambda sighting: sighting.admitted)
        self._stores.begin(tracked, sighting)
        if load_tokens:
            self._loads.start(tracked, tables, load_tokens)
        self._tiers.admitted(tracked)

    def _release(self, tracked: Tracked) -> None:
        """The request has lost its device blocks, but goes on."""
        if tracked.admitted:
            self._let_go(tracked)
            self._tiers.preempted(tracked)
            for manager in self.shared.managers:
                manager.request_preempted(tracked.context)

    def _let_go(self, tracked: Tracked) -> None:
        tracked.admitted = tracked.has_run = False
        self._stores.end(tracked)
        self._loads.forget_load(tracked)
        self.shared.pins.watch_owned(tracked.context)

    def plan_step(self, output: Any) -> Orders:
        self.shared.cache.now = self._clock()
        scheduled = output.num_scheduled_tokens
        self._note_preemptions(output)
        if not scheduled and self.shared.pins.quarantined_blocks:
            self._starvation.nothing_ran(self._requests.values())
        self._retentions.expire()
        self.shared.cache.index.policy.step(self.shared.cache.now)
        self._tiers.before_stores()
        for new in output.scheduled_new_reqs:
            tracked = self._requests[new.req_id]
            tracked.has_run = True
            if not tracked.is_counted:
                self._accounting.count(tracked, new.num_computed_tokens)
        for tracked, tokens in self._stores.due.reached(scheduled):
            self._stores.advance(tracked, tokens)
        loads, stores = self._loads.orders, self._stores.take_orders()
        tier_orders, weights_may_differ = self._tiers.plan_step(output)
        only_waits = not scheduled and self._all_wait()
        if not (loads or stores or tier_orders or weights_may_differ or only_waits):
            return NO_ORDERS
        self._loads.orders = []
        return Orders(loads, stores, tier_orders, weights_may_differ, only_waits)

    def _note_preemptions(self, output: Any) -> None:
        for request_id in sorted(output.preempted_req_ids or ()):
            tracked = self._requests.get(request_id)
            if tracked and tracked.request.status == RequestStatus.PREEMPTED:
                self._release(tracked)
                if self._withdrawn:
                    self._withdrawn.preempted(tracked.request)
        if self._withdrawn:
            self._withdrawn.note_step(output)

    def _all_wait(self) -> bool:
        requests = self._requests.values()
        return bool(requests) and not any(tracked.has_run for tracked in requests)

    def record(self, reports: Reports) -> None:
        self.shared.cache.now = self._clock()
        self.shared.ledger.record(reports.reports)

    def end_step(self) -> Sequence[Any]:
        """Returns the step's KV events."""
        self.shared.pins.postpone_reuse()
        self._tiers.end_step(self._clock)
        return self.shared.events.take() if self.shared.events else ()

    def hit_sources(self, request: Any) -> dict[Any, int]:
        return self._accounting.hit_sources(self._requests[request.request_id])

    def finish_request(self, request: Any, has_blocks: bool) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its response."""
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None:
            return None
        self.shared.cache.now = self._clock()
        if has_blocks:
            self._stores.finish(tracked)
        hints.apply_retains(self._retentions, tracked)
        if self._recorder and tracked.admitted_at is not None:
            lengths = request.num_prompt_tokens, request.num_output_tokens
            self._recorder.record(tracked.admitted_at, *lengths, tracked.keys)
        self._let_go(tracked)
        self._loads.stop_waiting(tracked)
        self._tiers.finished(tracked)
        if self._withdrawn:
            self._withdrawn.finished(request)
        for manager in self.shared.managers:
            manager.request_finished(tracked.context)
        return self._accounting.explain(tracked)

    def give_way(self) -> bool:
        """The device is out of blocks. Returns whether some were freed for it."""
        return self.shared.pins.watch_all()

    @property
    def is_busy(self) -> bool:
        """Whether steps are needed to send orders or fetch reports. Stuck jobs don't count."""
        return bool(
            self.shared.ledger.unfinished or self._stores.has_planned or self._tiers.is_busy
        )

    def take_stats(self) -> metrics.Stats | None:
        self._gauges.update()
        return self.shared.tally.take()

    def reset(self) -> None:
        self._retentions.clear()
        self._gauges.update()
        self.shared.cache.reset()
        # Requests that keep their blocks hold KV from before the reset, and must not store it.
        self._stores.due.clear()
        pool = self.shared.device.block_pool
        if pool.get_num_free_blocks() < pool.num_gpu_blocks - 1:
            # The device's own reset has failed. Its hits would bring the old KV back into RAM.
            pool.evict_blocks(set(range(1, pool.num_gpu_blocks)))
        self._tiers.reset()
        for manager in self.shared.managers:
            manager.reset()

    def shutdown(self) -> None:
        if self._recorder:
            self._recorder.close()
        for manager in self.shared.managers:
            manager.shutdown()
