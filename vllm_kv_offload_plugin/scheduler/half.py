"""The scheduler half: follows each request through vLLM's hooks. It decides, and never blocks."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..jobs import JobTable
from ..logs import ThrottledWarning, logger
from ..messages import NO_ORDERS, POOL_JOB, Handshake, Orders, Reports
from ..observe.events import Event
from ..spec import OffloadingSpec
from ..storage.tier import Tier
from ..vllm.model import Model
from ..vllm.protocols import DeviceCache, Request, Step, Tables
from . import params, setup
from .moving.device_blocks import DeviceBlocks
from .moving.movers import Movers
from .moving.spills import device_chunks
from .moving.transfers import Transfers
from .naming.fingerprints import Fingerprints
from .observer import KvEvents, Observer
from .operator.device_authors import DeviceAuthors
from .operator.dispatch import Operator
from .operator.eraser import Eraser
from .phases import WITH_BLOCKS, Phase
from .queue.tiers import Tiers
from .queue.waiting import Waiting
from .requests import Tracked
from .tenants import tenants_by_salt
from .withdrawn import WithdrawnSteps

# While requests only decode, a step is planned this often, for what goes by the clock.
_UPKEEP_S = 0.25

_warn = ThrottledWarning()


class SchedulerHalf:
    def __init__(
        self,
        spec: OffloadingSpec,
        model: Model,
        device: DeviceCache,
        handshakes: Sequence[Handshake],
        tiers: Sequence[Tier],
        trace_path: Path | None,
        clock: Callable[[], float],
    ) -> None:
        settings, plan, pool = spec.settings, handshakes[0].plan, device.block_pool
        self._settings, self._model, self._device, self._clock = settings, model, device, clock
        self._tenants = tenants_by_salt(settings)
        self._requests: dict[str, Tracked] = {}
        events = KvEvents(model, settings, pool)
        traits = setup.traits_of(tiers, model, handshakes[0].stored_chunk_bytes)
        self._ram = ram = setup.open_ram(
            spec, plan, traits, events.source, pool.num_gpu_blocks, device_chunks(model, device)
        )
        ram.now = clock()
        self._observer = observer = Observer(ram, events, settings, trace_path)
        self._jobs = jobs = JobTable(handshakes[0].worker_count)
        self._times, self._blocks = observer.times, DeviceBlocks(pool)
        timeout_s, requests = settings.transfer_timeout_s, self._requests
        transfers = Transfers(ram, self._blocks, jobs, observer.tally, timeout_s)
        linked = Tiers(traits, settings, ram, jobs, transfers, observer)
        in_step_frames = settings.sync_load_budget_bytes / max(plan.frame_bytes)
        self._movers = movers = Movers(
            model, device, ram, transfers, linked.writers, in_step_frames
        )
        self._waiting = waiting = Waiting(model, device, ram, linked, movers, observer, settings)
        self._withdrawn = WithdrawnSteps(model, pool) if model.has_priorities else None
        self._fingerprints = Fingerprints(
            device, jobs, handshakes[0], requests, timeout_s, self.reset, waiting.renamed
        )
        eraser = Eraser(ram, DeviceAuthors(model, device), movers, requests, waiting.renamed)
        self._operator = Operator(settings, ram, linked, movers.backups, eraser)
        if self._operator.is_busy:
            self._fingerprints.use_tiers_at_once()
        self._quiet_until = -math.inf
        """Until then steps may skip their planning, unless something happens."""
        self._has_skipped = False
        self._is_pool_ready = not settings.async_init
        if settings.async_init:
            jobs.add(self._pool_is_ready, job_id=POOL_JOB)
        handlers = {handshake.handler for handshake in handshakes if handshake.handler}
        summary = observer.gauges.summary(handlers, settings.eviction_policy)
        logger.info("%s %s", summary, observer.sizes.describe())

    def _pool_is_ready(self, job: object) -> None:
        self._is_pool_ready = True
        logger.info("The KV pool is ready, and offloading begins.")

    def _wake(self) -> None:
        self._ram.now, self._quiet_until, self._has_skipped = self._clock(), -math.inf, False

    def add_request(self, request: Request) -> None:
        self._wake()
        context = params.context_of(
            request, self._settings.priority_range, self._tenants, self._ram.now
        )
        context = self._operator.obey(context)
        tracked = Tracked(request, context, self._model, self._device, self._ram.history.keys_of)
        self._operator.arrived(tracked)
        if not self._is_pool_ready:
            tracked.max_load_tokens = tracked.max_offload_tokens = 0
        elif self._settings.access_mode == "read":
            tracked.max_offload_tokens = 0
        elif self._settings.access_mode == "write":
            tracked.max_load_tokens = 0
        self._requests[request.request_id] = tracked
        for lease_id in tracked.hints.releases:  # A tenant can name only its own leases.
            self._ram.hints.release((context.tenant, lease_id))
        for lease_id in tracked.hints.invalidations:
            self._ram.hints.invalidate((context.tenant, lease_id))
        self._fingerprints.add_request(tracked)
        self._waiting.arrived(tracked)

    def may_load(self, request: Request) -> bool:
        return self._waiting.lookups.peek(self._requests[request.request_id])

    def lookup(self, request: Request, device_tokens: int) -> tuple[int | None, bool]:
        """The tokens to load, or None to be asked again, and whether it must wait for them."""
        tracked = self._requests[request.request_id]
        self._wake()
        if tracked.phase is Phase.LOADING:
            # A load has failed, maybe another connector's. vLLM would count its reservation
            # against a second load, for ever if the two don't fit together.
            tracked.max_load_tokens = 0
            self._observer.accounting.load_failed(tracked.breakdown)
        # A failed load, or a reset of running requests, takes its blocks without another notice.
        self._preempted(tracked)
        if self._fingerprints.must_wait(tracked, self._ram.now):
            return None, False
        tokens, must_wait = self._waiting.lookups.answer(tracked, device_tokens)
        if tokens is not None:
            self._movers.stores.looked_up(tracked, range(device_tokens, device_tokens + tokens))
        return tokens, must_wait

    def allocated(self, request: Request, tables: Tables, load_tokens: int) -> None:
        """Called when a request gets its blocks, and again when its load has ended."""
        tracked = self._requests[request.request_id]
        self._quiet_until = -math.inf
        if tracked.phase in WITH_BLOCKS:
            self._movers.loads.forget(tracked.context)
            return
        tracked.enter(Phase.LOADING)
        hit, fetch = self._waiting.allocated(tracked, load_tokens)
        self._movers.stores.begin(tracked)
        if tracked.hints.returns_in_s:
            self._ram.hints.foresee(tracked.context, tracked.hints.returns_in_s)
        if hit:
            self._movers.loads.start(tracked, tables, hit, fetch)
        self._waiting.tiers.prefetches.remove(tracked.context)

    def _preempted(self, tracked: Tracked) -> None:
        if tracked.phase in WITH_BLOCKS:
            tracked.enter(Phase.PREEMPTED)
            self._movers.lost_blocks(tracked)
            self._ram.request_preempted(tracked.context)
            self._waiting.expect(tracked, at_front=True)

    def plan_step(self, step: Step) -> Orders:
        now = self._clock()
        self._times.planned(step, self._requests, now)
        if step.preempted_req_ids:
            self._note_preemptions(step.preempted_req_ids)
        if self._withdrawn:
            self._withdrawn.note_step(step)
        self._has_skipped = now < self._quiet_until and self._movers.passes_quietly(step)
        if self._has_skipped:
            return NO_ORDERS
        self._ram.now = now
        orders = self._plan(step)
        is_quiet = orders is NO_ORDERS and not self.is_busy
        self._quiet_until = now + _UPKEEP_S if is_quiet else -math.inf
        return orders

    def _plan(self, step: Step) -> Orders:
        scheduled = step.num_scheduled_tokens
        self._waiting.plan_step(self._requests.values(), is_empty=not scheduled)
        self._ram.step(self._times.depth_cost)
        for new in step.scheduled_new_reqs:
            tracked = self._requests[new.req_id]
            tracked.enter(Phase.RUNNING)
            self._observer.ran(tracked, new.num_computed_tokens)
        self._movers.plan_step(step, self._requests)
        tiers = self._waiting.tiers
        if self._fingerprints.may_use_tiers:
            if self._is_pool_ready:
                self._operator.plan_step(self._ram.now)
            tiers.plan_step()
        loads, stores = self._movers.transfers.plan_step()
        only_waits = not scheduled and self._all_wait()
        orders = loads, stores, tiers.take_orders(), self._fingerprints.take_checks(), only_waits
        return Orders(*orders) if any(orders) else NO_ORDERS

    def _note_preemptions(self, request_ids: set[str]) -> None:
        self._wake()
        for request_id in sorted(request_ids):
            tracked = self._requests.get(request_id)
            if tracked and tracked.request.status.name == "PREEMPTED":
                self._preempted(tracked)
                if self._withdrawn:
                    self._withdrawn.preempted(tracked.request)

    def _all_wait(self) -> bool:
        requests = self._requests.values()
        return bool(requests) and all(tracked.phase is not Phase.RUNNING for tracked in requests)

    def record(self, reports: Reports) -> None:
        self._wake()
        if reports.changed:
            self._fingerprints.note_changes(reports.changed)
        self._jobs.record(reports.reports)

    def end_step(self) -> Sequence[Event]:
        """Returns the step's KV events."""
        self._blocks.postpone_reuse()
        self._operator.end_step()
        self._times.ended(self._clock())
        return self._observer.events.take()

    def hits_by_tier(self, request: Request) -> dict[str, int]:
        return self._requests[request.request_id].breakdown.hits

    def finish_request(self, request: Request, has_blocks: bool) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its response."""
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None:
            return None
        self._wake()
        stored_chunks = self._movers.stores.finish(tracked, has_blocks)
        self._follow_hints(tracked, stored_chunks)
        reply = self._operator.finished(tracked, stored_chunks)
        self._observer.finished(tracked)
        tracked.enter(Phase.FINISHED)
        self._movers.lost_blocks(tracked)
        self._waiting.finished(tracked, stored_chunks)
        self._fingerprints.finish_request(tracked)
        if self._withdrawn:
            self._withdrawn.finished(request)
        self._ram.request_finished(tracked.context)
        reply |= params.explain(tracked.context, tracked.breakdown, self._settings.allow_explain)
        params.keep_only_small(tracked.context)
        return (reply and params.unanswered(request, reply)) or None

    def _follow_hints(self, tracked: Tracked, stored_chunks: int) -> None:
        """When the request ends, so that they cover its answer, and their time starts now."""
        hints, context = tracked.hints, tracked.context
        if hints.returns_in_s:
            self._ram.hints.foresee(context, hints.returns_in_s)
        for lease_id, ttl_s in hints.retains.items() if stored_chunks else ():
            if not self._ram.hints.retain(
                context, lease_id, tracked.current_keys(), stored_chunks, ttl_s
            ):
                _warn("A cpu.retain hint was not granted: too much is retained already.")

    def give_way(self) -> bool:
        """The device is out of blocks. Returns whether some were freed for it."""
        return self._blocks.watch_all()

    @property
    def is_busy(self) -> bool:
        """Whether steps are needed to send orders or fetch reports. Stuck jobs don't count."""
        if self._jobs.unfinished or self._movers.transfers.is_busy or self._observer.events.is_busy:
            return True
        return self._operator.is_busy and self._fingerprints.may_use_tiers

    def take_metrics(self) -> dict[str, Any]:
        if self._has_skipped:
            return self._observer.tally.take()
        return self._observer.take_metrics(self._blocks.quarantined_blocks)

    def reset(self) -> None:
        self._observer.gauges.update(self._blocks.quarantined_blocks)
        self._wake()
        self._movers.reset()
        self._ram.reset()
        self._waiting.tiers.reset()
        self._operator.reset()
        self._fingerprints.emptied()

    def shutdown(self) -> None:
        if lost := self._movers.transfers.unfinished_writes:
            logger.warning("The engine has stopped before %d writes to KV tiers had ended.", lost)
        self._observer.shutdown()
        self._ram.shutdown()
