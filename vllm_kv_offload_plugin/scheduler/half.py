"""The scheduler half: follows each request through vLLM's hooks. It decides, and never blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cache.sizes import KVSizes
from ..jobs import Job, JobTable
from ..logs import ThrottledWarning, logger
from ..messages import POOL_JOB, Handshake, Orders, Reports
from ..observe.accounting import Accounting, Start
from ..observe.events import Event
from ..observe.gauges import PoolGauges
from ..observe.metrics import Tally
from ..spec import OffloadingSpec
from ..storage.tier import Tier
from ..tiering.reads import Reads
from ..tiering.writes import Writer
from ..vllm.model import Model
from ..vllm.protocols import DeviceCache, Request, Step, Tables
from . import params, setup
from .device_blocks import DeviceBlocks
from .fingerprints import Fingerprints
from .kv_events import KvEvents
from .loads import Loads
from .long_prompts import LongPrompts
from .lookups import Lookup, Lookups
from .phases import WITH_BLOCKS, Phase
from .prompt_tails import PromptTails
from .recorder import TraceRecorder
from .requests import Tracked
from .resume_points import ResumePoints
from .spills import Spills, device_chunks
from .starvation import Starvation
from .store_jobs import StoreJobs
from .stores import Stores
from .tenants import tenants_by_salt
from .tiers import Tiers
from .withdrawn import WithdrawnSteps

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
        frame_bytes = sum(plan.frame_bytes)
        self._settings, self._model, self._device, self._clock = settings, model, device, clock
        self._tenants = tenants_by_salt(settings)
        self._requests: dict[str, Tracked] = {}
        self._never_allocated: set[Tracked] = set()
        self._events = events = KvEvents(model, settings, pool)
        # A tier is reached through RAM, and should have the KV before a crash can lose it.
        on_device = device_chunks(model, device) if settings.spill and not tiers else 0
        staging = setup.set_staging_aside(spec, model, plan, tiers)
        frame_count = plan.frame_count - (staging.frame_count if staging else 0)
        self._ram = ram = setup.open_ram(spec, plan, frame_count, events.source, on_device)
        self._jobs = jobs = JobTable(handshakes[0].worker_count)
        self._tally = tally = Tally()
        self._blocks = blocks = DeviceBlocks(pool)
        in_step_frames = settings.sync_load_budget_bytes / max(plan.frame_bytes)
        self._tails = tails = None
        if model.has_tails and ram.may_keep_tails:
            self._tails = tails = PromptTails(model, device, blocks, ram, jobs, tally)
        self._loads = Loads(model, device, blocks, ram, tails, jobs, tally, in_step_frames)
        self._lookups = Lookups(ram, self._loads, tails, tally, settings.lookup_timeout_s)
        self._is_hybrid = any(group.is_sparse for group in model.layout.groups)
        self._points = ResumePoints(model, device, ram, has_tiers=bool(tiers))
        self._store_jobs = StoreJobs(ram, blocks, jobs, tally)
        self._spills = Spills(model, device, blocks, ram, self._store_jobs) if ram.spills else None
        self._stores = Stores(model, device, self._points, self._store_jobs, self._spills)
        links, outbox = setup.link_tiers(
            tiers, model, handshakes[0].stored_chunk_bytes, jobs, tally
        )
        reads = Reads(ram, frame_bytes)
        writers = [
            Writer(t, ram, events.source, plan.frame_bytes) for t in links if t.traits.writes
        ]
        long_prompts = None
        if staging:
            long_prompts = LongPrompts(
                model, device, blocks, ram, self._points, staging, reads, writers, jobs, tally
            )
        self._tiers = Tiers(
            links, outbox, jobs, settings, ram, self._points, reads, writers, long_prompts
        )
        self._fingerprints = Fingerprints(
            device,
            jobs,
            handshakes[0],
            self._requests,
            settings.transfer_timeout_s,
            self.reset,
            self._requeue,
        )
        self._starvation = Starvation(
            blocks, settings.lookup_timeout_s, settings.transfer_timeout_s
        )
        self._withdrawn = WithdrawnSteps(model, pool) if model.has_priorities else None
        self._pool_job = _PoolJob() if settings.async_init else None
        if self._pool_job:
            jobs.add(self._pool_job, POOL_JOB)
        sizes = KVSizes(model.layout, tuple(n * frame_bytes for n in plan.block_frames))
        self._recorder = trace_path and TraceRecorder(
            trace_path, settings.record_trace_max_bytes, sizes, clock()
        )
        labels = [link.traits.label for link in links]
        expects_hits = settings.access_mode == "readwrite"
        self._accounting = Accounting(ram, tally, labels, logger.warning if expects_hits else None)
        self._gauges = PoolGauges(ram, tally, frame_bytes)
        handlers = {handshake.handler for handshake in handshakes if handshake.handler}
        summary = self._gauges.summary(handlers, settings.eviction_policy)
        logger.info("%s %s", summary, sizes.describe())

    def add_request(self, request: Request) -> None:
        context = params.context_of(request, self._settings.priority_range, self._tenants)
        tracked = Tracked(request, context, self._model, self._device)
        if self._pool_job and not self._pool_job.is_done:
            tracked.max_load_tokens = tracked.max_offload_tokens = 0
        elif self._settings.access_mode == "read":
            tracked.max_offload_tokens = 0
        elif self._settings.access_mode == "write":
            tracked.max_load_tokens = 0
        self._requests[request.request_id] = tracked
        self._never_allocated.add(tracked)
        for lease_id in tracked.hints.releases:  # A tenant can name only its own leases.
            self._ram.end_retention((context.tenant, lease_id))
        self._fingerprints.add_request(tracked)
        self._queue(tracked)

    def _requeue(self, tracked: Tracked) -> None:
        if tracked in self._never_allocated:
            self._tiers.prefetches.remove(tracked.context)
            self._queue(tracked)

    def _queue(self, tracked: Tracked) -> None:
        self._tiers.prefetches.add(tracked, self._accounting.open(tracked.context))
        self._expect(tracked)

    def _expect(self, tracked: Tracked, at_front: bool = False) -> None:
        chunks = tracked.loadable_tokens() // self._model.layout.chunk_tokens
        if chunks:
            self._ram.expect(tracked.current_keys(), chunks, tracked.context, at_front)

    def may_load(self, request: Request) -> bool:
        tracked = self._requests[request.request_id]
        return (
            self._lookups.peek(tracked)
            or self._tiers.prefetches.streamable_tokens(tracked.context) > 0
        )

    def lookup(self, request: Request, device_tokens: int) -> tuple[int | None, bool]:
        """The tokens to load, or None to be asked again, and whether it must wait for them."""
        tracked = self._requests[request.request_id]
        now = self._ram.now = self._clock()
        if tracked.phase is Phase.LOADING:
            # A load has failed, maybe another connector's. vLLM would count its reservation
            # against a second load, for ever if the two don't fit together.
            tracked.max_load_tokens = 0
            self._accounting.load_failed(tracked.context)
        # A failed load, or a reset of running requests, takes its blocks without another notice.
        self._preempted(tracked)
        if self._fingerprints.must_wait(tracked, now):
            return None, False
        if self._blocks.quarantined_blocks and self._starvation.steps_aside(tracked, now):
            return None, False
        is_undecided = self._tiers.prefetches.is_undecided(tracked.context, device_tokens)
        streamable = self._tiers.prefetches.streamable_tokens(tracked.context)
        tokens = self._lookups.answer(tracked, device_tokens, is_undecided, streamable)
        if tokens is None:
            return None, False
        if tokens and self._starvation.load_never_fits(tracked, now):
            tokens = 0
        if tokens and self._tails and not self._tails.leaves_room(tracked):
            tokens = 0
        hit = range(device_tokens, device_tokens + tokens)
        if self._is_hybrid:
            sighting = self._ram.preview(tracked.current_keys(), tracked.context)
            self._points.choose(tracked, self._stores.limit(tracked, sighting), hit)
        if not hit:
            return 0, False
        is_streamed = self._lookups.is_streamed(tracked)
        return tokens, is_streamed or not self._loads.fits_in_step(hit.start, hit.stop)

    def allocated(self, request: Request, tables: Tables, load_tokens: int) -> None:
        """Called when a request gets its blocks, and again when its load has ended."""
        tracked = self._requests[request.request_id]
        if tracked.phase in WITH_BLOCKS:
            self._loads.forget(tracked.context)
            return
        tracked.enter(Phase.LOADING)
        self._starvation.allocated(tracked)
        lookup = self._lookups.take(tracked)
        hit = range(lookup.device_tokens, lookup.device_tokens + load_tokens)
        if hit and self._tails:
            self._tails.loaders.add(tracked)
        if hit and lookup.is_streamed:
            self._tiers.stream_in(
                tracked, hit, self._loads.targets(tracked, tables, hit.start, hit.stop)
            )
            self._loads.note_loader(tracked, hit.start, hit.stop)
        if tracked in self._never_allocated:
            self._started(tracked, lookup, load_tokens)
        self._stores.begin(tracked, self._ram.touch(tracked.current_keys(), tracked.context))
        if tracked.hints.returns_in_s:
            self._ram.foresee(tracked.context, tracked.hints.returns_in_s)
        if hit and not lookup.is_streamed:
            self._loads.start(tracked, tables, hit.start, hit.stop)
            if self._spills:
                self._spills.load_started(tracked, load_tokens)
        self._tiers.allocated(tracked)

    def _started(self, tracked: Tracked, lookup: Lookup, load_tokens: int) -> None:
        self._never_allocated.remove(tracked)
        self._tiers.prefetches.note_setbacks(tracked.context, lookup.device_tokens)
        start = Start(
            tracked.current_keys(),
            tracked.request.num_prompt_tokens,
            lookup.device_tokens,
            lookup.device_tokens + load_tokens,
            lookup.expected_tokens,
            tracked.loadable_tokens(lookup.device_tokens),
        )
        self._accounting.started(tracked.context, start)
        if self._recorder:
            self._recorder.started(tracked, self._ram.now)

    def _preempted(self, tracked: Tracked) -> None:
        if tracked.phase in WITH_BLOCKS:
            self._lose_blocks(tracked, Phase.PREEMPTED)
            self._tiers.preempted(tracked)
            self._ram.request_preempted(tracked.context)
            self._expect(tracked, at_front=True)

    def _lose_blocks(self, tracked: Tracked, phase: Phase) -> None:
        tracked.enter(phase)
        self._stores.end(tracked)
        self._loads.forget(tracked.context)
        self._blocks.watch_owned(tracked.context)
        self._stops_loading(tracked)

    def _stops_loading(self, tracked: Tracked) -> None:
        if self._spills:
            self._spills.load_ended(tracked)
        if self._tails:
            self._tails.loaders.discard(tracked)

    def plan_step(self, step: Step) -> Orders:
        now = self._ram.now = self._clock()
        scheduled = step.num_scheduled_tokens
        if step.preempted_req_ids:
            self._note_preemptions(step.preempted_req_ids)
        if self._withdrawn:
            self._withdrawn.note_step(step)
        if not scheduled and self._blocks.quarantined_blocks:
            self._starvation.nothing_ran(self._requests.values(), now)
        self._ram.step()
        self._tiers.before_stores(self._fingerprints.may_use_tiers)
        for new in step.scheduled_new_reqs:
            tracked = self._requests[new.req_id]
            tracked.enter(Phase.RUNNING)
            self._stops_loading(tracked)
            self._accounting.ran(tracked.context, new.num_computed_tokens)
        self._stores.plan_step(scheduled)
        if self._spills:
            self._spills.plan_step(step.total_num_scheduled_tokens)
        loads, stores = self._loads.take_orders(), self._store_jobs.take_orders()
        if self._tails:
            stores += self._tails.plan_step(step, self._requests)
        for_tiers = self._tiers.plan_step(step, self._fingerprints.may_use_tiers)
        if checks := self._fingerprints.take_checks():
            for_tiers = replace(for_tiers, checks=checks)
        only_waits = not scheduled and self._all_wait()
        if not (loads or stores or only_waits):
            return for_tiers
        loads, stores = [*loads, *for_tiers.loads], [*stores, *for_tiers.stores]
        return replace(for_tiers, loads=loads, stores=stores, only_waits=only_waits)

    def _note_preemptions(self, request_ids: set[str]) -> None:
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
        self._ram.now = self._clock()
        if reports.changed:
            self._fingerprints.note_changes(reports.changed)
        self._jobs.record(reports.reports)

    def end_step(self) -> Sequence[Event]:
        """Returns the step's KV events."""
        self._blocks.postpone_reuse()
        self._tiers.end_step(self._clock)
        return self._events.take()

    def hits_by_tier(self, request: Request) -> dict[str, int]:
        return self._accounting.hits_by_tier(self._requests[request.request_id].context)

    def finish_request(self, request: Request, has_blocks: bool) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its response."""
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None:
            return None
        self._ram.now = self._clock()
        stored_chunks = self._stores.finish(tracked, has_blocks)
        if has_blocks and tracked.phase is Phase.RUNNING and not self._model.states_lag:
            self._tiers.answered(tracked)
        self._follow_hints(tracked, stored_chunks)
        if self._recorder:
            self._recorder.finished(tracked)
        self._lose_blocks(tracked, Phase.FINISHED)
        self._never_allocated.discard(tracked)
        self._lookups.take(tracked)
        self._starvation.finished(tracked)
        self._fingerprints.finish_request(tracked)
        self._tiers.finished(tracked, stored_chunks)
        self._points.forget(tracked)
        if self._withdrawn:
            self._withdrawn.finished(request)
        self._ram.request_finished(tracked.context)
        breakdown = self._accounting.close(tracked.context)
        return params.explain(request, tracked.context, breakdown, self._settings.allow_explain)

    def _follow_hints(self, tracked: Tracked, stored_chunks: int) -> None:
        """When the request ends, so that they cover its answer, and their time starts now."""
        hints, context = tracked.hints, tracked.context
        if hints.returns_in_s:
            self._ram.foresee(context, hints.returns_in_s)
        for lease_id, ttl_s in hints.retains.items() if stored_chunks else ():
            name = (context.tenant, lease_id)
            if not self._ram.retain(name, tracked.current_keys(), stored_chunks, ttl_s):
                _warn("A cpu.retain hint was not granted: max_retained_share of RAM is retained.")

    def give_way(self) -> bool:
        """The device is out of blocks. Returns whether some were freed for it."""
        return self._blocks.watch_all()

    @property
    def is_busy(self) -> bool:
        """Whether steps are needed to send orders or fetch reports. Stuck jobs don't count."""
        has_jobs = self._jobs.unfinished or self._store_jobs.has_planned
        return bool(has_jobs or self._tiers.is_busy or self._events.is_busy)

    def take_metrics(self) -> dict[str, Any]:
        self._gauges.update(self._blocks.quarantined_blocks)
        return self._tally.take()

    def reset(self) -> None:
        self._gauges.update(self._blocks.quarantined_blocks)
        self._ram.reset()
        # Requests that keep their blocks hold KV from before the reset, and must not store it.
        self._stores.end_all()
        self._blocks.uncache_if_in_use()
        self._tiers.reset(self._accounting)
        self._fingerprints.emptied()

    def shutdown(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._ram.shutdown()


class _PoolJob(Job):
    def __init__(self) -> None:
        self.is_done = False

    def finish(self, success: bool) -> None:
        self.is_done = True
        logger.info("The KV pool is ready, and offloading begins.")
