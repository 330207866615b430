"""Follows a request from its arrival, or its preemption, until it gets device blocks."""

from collections.abc import Collection

from ...cache.ram import Ram
from ...config import Settings
from ...observe import metrics
from ...tiering.reads import Fetch
from ...vllm.model import Model
from ...vllm.protocols import DeviceCache
from ..moving.movers import Movers
from ..observer import Observer
from ..requests import Tracked
from .admission import Admission
from .lookups import Lookups
from .partial_blocks import PartialBlocks
from .starvation import Starvation
from .tiers import Tiers


class Waiting:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        ram: Ram,
        tiers: Tiers,
        movers: Movers,
        observer: Observer,
        settings: Settings,
    ) -> None:
        self._ram, self.tiers, self._observer, self._admission = ram, tiers, observer, None
        if (hold_s := settings.max_hold_s) and ram.attention_chunks:
            has_tiers = any(link.traits.reads and link.traits.writes for link in tiers.links)
            pool = device.block_pool
            self._admission = Admission(
                model, pool, ram, movers.spills, observer, hold_s, has_tiers
            )
        self._partial = PartialBlocks(model, device) if model.resumes_inside_blocks else None
        timeout_s, blocks = settings.lookup_timeout_s, movers.transfers.blocks
        self._starvation = Starvation(blocks, timeout_s, settings.transfer_timeout_s)
        guards = self._starvation, self._admission, self._partial
        self.lookups = Lookups(ram, movers, tiers.prefetches, *guards, timeout_s)

    def arrived(self, tracked: Tracked) -> None:
        self.tiers.prefetches.add(tracked)
        self.expect(tracked)
        if self._admission:
            self._admission.arrived(tracked)

    def renamed(self, tracked: Tracked) -> None:
        """Its keys or its limits have changed."""
        if tracked.hit_tokens is None:
            self.tiers.start_anew(tracked)
            self.expect(tracked)

    def expect(self, tracked: Tracked, at_front: bool = False) -> None:
        if chunks := tracked.loadable_tokens() // self._ram.layout.chunk_tokens:
            self._ram.expect(tracked.current_keys(), chunks, tracked.context, at_front)

    def allocated(self, tracked: Tracked, load_tokens: int) -> tuple[range, Fetch | None]:
        """The tokens to load, and the reads for them if they come straight from the tiers."""
        self._starvation.allocated(tracked)
        if self._partial:
            self._partial.started.add(tracked)
        lookup, prefetches = self.lookups.take(tracked), self.tiers.prefetches
        hit = range(lookup.device_tokens, lookup.device_tokens + load_tokens)
        if lookup.deferred_since is not None:
            waited = self._ram.now - lookup.deferred_since
            self._observer.tally.observe(metrics.DEFERRED_SECONDS, waited)
        fetch = prefetches.to_stream(tracked.context, hit) if hit and lookup.is_streamed else None
        if tracked.hit_tokens is None:
            prefetches.note_setbacks(tracked.context, hit.start)
            self._observer.started(tracked, hit, lookup.expected_tokens)
            if self._admission:
                self._admission.started(tracked, hit.stop)
        tracked.hit_tokens = hit.stop
        return hit, fetch

    def plan_step(self, requests: Collection[Tracked], is_empty: bool) -> None:
        self.lookups.plan_step()
        if is_empty:
            self._starvation.nothing_ran(requests, self._ram.now)
        if self._admission:
            self._admission.plan_step(is_empty)

    def finished(self, tracked: Tracked, stored_chunks: int) -> None:
        if self._admission:
            self._admission.finished(tracked)
        self.lookups.take(tracked)
        self._starvation.finished(tracked)
        if self._partial:
            self._partial.started.discard(tracked)
        self.tiers.finished(tracked, stored_chunks)
