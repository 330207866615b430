"""Answers vLLM's lookups, and turns the hits that it accepts into load jobs."""

from collections.abc import Sequence
from typing import Any

from ..cache.context import ReqContext
from ..cache.host_cache import Slots
from ..cache.lookup import Answer, longest_expected, longest_ready
from ..transfer.handler import Copy
from . import metrics
from .blocks import backed_tail, block_ids
from .jobs import Job
from .messages import LoadOrder, Report
from .requests import Tracked
from .state import Shared


class Loads:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._layout = shared.model.layout
        self._loaders: dict[bytes, ReqContext] = {}
        self.orders: list[LoadOrder] = []

    def peek(self, tracked: Tracked) -> bool:
        """Whether RAM has, or will have, anything for a request."""
        return self._hits(tracked, 0)[1] > 0

    def lookup(self, tracked: Tracked, device_tokens: int, tiers_undecided: bool) -> int | None:
        """The tokens that RAM adds to the device's own hit, or None to be asked again."""
        tracked.device_tokens = device_tokens
        ready, expected = self._hits(tracked, device_tokens)
        worth_waiting = expected > ready or (ready > device_tokens and self._follows_load(tracked))
        if (worth_waiting or tiers_undecided) and self._may_wait(tracked):
            return None
        tracked.expected_tokens = expected
        return ready - device_tokens

    def _hits(self, tracked: Tracked, device_tokens: int) -> tuple[int, int]:
        """Where the request could resume now, and where once pending stores have landed."""
        shared, request = self._shared, tracked.request
        # The last token must be computed for its logits, and vLLM can't rewind a Mamba state.
        limit = min(request.num_tokens - 1, device_tokens + tracked.max_load_tokens)
        limit -= limit % self._layout.chunk_tokens
        if limit <= device_tokens or request.skip_reading_external_kv:
            return device_tokens, device_tokens
        keys = shared.keys(tracked)
        answers = [manager.lookup(keys, tracked.context) for manager in shared.managers]
        ready = expected = longest_expected(self._layout, answers, device_tokens, limit)
        if any(Answer.PENDING in group_answers for group_answers in answers):
            ready = longest_ready(self._layout, answers, device_tokens, limit)
        return ready, expected

    def _first_key(self, tracked: Tracked) -> bytes:
        return tracked.keys[tracked.device_tokens // self._layout.chunk_tokens]

    def _follows_load(self, tracked: Tracked) -> bool:
        """Whether another request is loading this prefix into the device's prefix cache."""
        loader = self._loaders.get(self._first_key(tracked))
        if loader is None:
            return False
        # Wait for one load only, unless that one lengthened the device's hit.
        if tracked.awaited_load is None or tracked.awaited_load[0] != tracked.device_tokens:
            tracked.awaited_load = (tracked.device_tokens, loader)
        return tracked.awaited_load[1] is loader

    def _may_wait(self, tracked: Tracked) -> bool:
        now = self._shared.cache.now
        if tracked.deferred_since is None:
            tracked.deferred_since = now
        return now - tracked.deferred_since < self._shared.settings.lookup_timeout_s

    def stop_waiting(self, tracked: Tracked) -> None:
        if tracked.deferred_since is not None:
            waited = self._shared.cache.now - tracked.deferred_since
            self._shared.tally.observe(metrics.DEFERRED_SECONDS, waited)
        tracked.deferred_since = tracked.awaited_load = None

    def start(self, tracked: Tracked, tables: Sequence[Sequence[Any]], tokens: int) -> None:
        """Order a load of `tokens` into the blocks that vLLM has just allocated."""
        shared = self._shared
        job = _LoadJob(self, shared, tracked)
        copies = self._prepare(job, tables, tracked.device_tokens + tokens)
        job.blameless = copies is None
        self.orders.append(LoadOrder(shared.ledger.add(job), tracked.context.req_id, copies))
        if copies is not None and shared.device.enable_caching:
            tracked.loading_key = self._first_key(tracked)
            self._loaders.setdefault(tracked.loading_key, tracked.context)

    def _prepare(
        self, job: "_LoadJob", tables: Sequence[Sequence[Any]], end: int
    ) -> list[Copy] | None:
        """None if vLLM has shortened the hit to an end that can't be resumed from."""
        shared, tracked = self._shared, job.tracked
        copies = []
        for manager, group_id in zip(shared.managers, shared.model.vllm_group_ids, strict=True):
            group = manager.group
            if end % group.block_tokens:
                return None
            needed = group.needed_blocks(end)
            start = max(needed.start, tracked.device_tokens // group.block_tokens)
            targets = backed_tail(tables[group_id][start : needed.stop])
            if not targets:
                continue
            blocks = needed[-len(targets) :]
            slots = manager.prepare_load(tracked.keys, blocks, tracked.context)
            if slots is None:
                return None
            job.slots.append(slots)
            job.targets += targets
            copies.append(Copy(group.index, block_ids(targets), slots.frames))
        return copies

    def forget_load(self, tracked: Tracked) -> None:
        """The request's load has reached the device's prefix cache, or never will."""
        key, tracked.loading_key = tracked.loading_key, None
        if key is not None and self._loaders.get(key) is tracked.context:
            del self._loaders[key]


class _LoadJob(Job):
    def __init__(self, loads: Loads, shared: Shared, tracked: Tracked) -> None:
        self._loads = loads
        self._shared = shared
        self.tracked = tracked
        self.slots: list[Slots] = []
        self.targets: list[Any] = []
        self.blameless = False
        """Whether a failure says nothing against the blocks in RAM."""

    def note(self, report: Report) -> None:
        self._shared.tally.transfer(metrics.LOAD, report.size, report.seconds)

    def finish(self, success: bool) -> None:
        shared, tracked = self._shared, self.tracked
        for slots in self.slots:
            manager = shared.managers[slots.group]
            manager.complete_load(slots, tracked.context, success=success or self.blameless)
        if not success:
            shared.tally.add(metrics.LOAD_FAILURES)
            self._loads.forget_load(tracked)
        del self.tracked  # A stuck job may stay for ever, and must not keep the request alive.

    def quarantine(self) -> None:
        self._shared.pins.quarantine(self.targets)
        self._shared.quarantine(self.slots)

    def end_quarantine(self) -> None:
        self._shared.pins.end_quarantine(self.targets)
        self._shared.end_quarantine(self.slots)
