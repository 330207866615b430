"""Tells the tiers' planners what happens in the engine, and collects their orders."""

import math
from collections.abc import Sequence

from ...cache.ram import Ram
from ...logs import ThrottledWarning
from ...observe.breakdown import Breakdown
from ...tiering.link import TierLink
from ...tiering.prefetch import Prefetches
from ...tiering.request import TierRequest
from ...tiering.returns import Returns
from ...tiering.tasks import TierOrder
from ...tiering.writes import Writer
from ..requests import Tracked

_warn = ThrottledWarning()


class Tiers:
    def __init__(
        self,
        links: Sequence[TierLink],
        outbox: list[TierOrder],
        ram: Ram,
        prefetches: Prefetches,
        writers: Sequence[Writer],
    ) -> None:
        self.links, self._outbox, self._ram = links, outbox, ram
        self.prefetches = prefetches
        self._auditors = [writer.auditor for writer in writers if writer.auditor]
        self._returns = Returns({link.traits.locality for link in links})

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
