"""Tells the tiers' planners what happens in the engine, and collects their orders."""

import math
from collections.abc import Sequence

from ...cache.ram import Ram
from ...config import Settings
from ...jobs import JobTable
from ...logs import ThrottledWarning
from ...observe.breakdown import Breakdown
from ...tiering.link import TierLink, TierTraits
from ...tiering.prefetch import Patience, Prefetches
from ...tiering.request import TierRequest
from ...tiering.returns import Returns
from ...tiering.tasks import TierOrder
from ...tiering.writes import Writer
from ..moving.transfers import Transfers
from ..observer import Observer
from ..requests import Tracked

# Of lookup_timeout_s, for a prefill engine's writes. The rest is for reading what has come.
_AWAITED_SHARE = 0.5

_warn = ThrottledWarning()


class Tiers:
    def __init__(
        self,
        traits: Sequence[TierTraits],
        settings: Settings,
        ram: Ram,
        jobs: JobTable,
        transfers: Transfers,
        observer: Observer,
    ) -> None:
        self._ram, self._outbox = ram, list[TierOrder]()
        self.links = links = [TierLink(own, jobs, observer.tally, self._outbox) for own in traits]
        events = observer.events.source
        self.writers = [Writer(link, ram, events) for link in links if link.traits.writes]
        self._auditors = [writer.auditor for writer in self.writers if writer.auditor]
        self._returns = Returns({own.locality for own in traits})
        patience = Patience(
            observer.times.prefill_rate if settings.load_or_recompute else None,
            settings.tier_min_tokens if settings.load_or_recompute else 0,
            settings.lookup_timeout_s * _AWAITED_SHARE,
        )
        readable = [link for link in links if link.traits.reads]
        self.prefetches = Prefetches(readable, ram, transfers.read, patience)

    def start_anew(self, request: TierRequest) -> None:
        self.prefetches.remove(request.context)
        request.breakdown = Breakdown()
        self.prefetches.add(request)

    def finished(self, tracked: Tracked, stored_chunks: int) -> None:
        if self.links:
            self.prefetches.remove(tracked.context)
            in_s = tracked.hints.returns_in_s or math.inf
            is_due = in_s < math.inf and stored_chunks and tracked.loadable_tokens(0)
            if is_due and not self._returns.add(tracked, in_s, self._ram.now):
                _warn("Too many conversations are due to return. Some won't be fetched early.")

    def plan_step(self) -> None:
        if self.links:
            self.prefetches.plan_step()
            self.prefetches.add_early(self._returns.take_due(self._ram.now))
            for auditor in self._auditors:
                auditor.plan_step()

    def take_orders(self) -> list[TierOrder]:
        orders, self._outbox[:] = self._outbox[:], ()
        return orders

    def reset(self) -> None:
        for request in self.prefetches.remove_all():
            self.start_anew(request)
        self._returns.clear()
