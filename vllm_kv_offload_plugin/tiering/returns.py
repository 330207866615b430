"""Remembers conversations that are said to return, to fetch them from the tiers in time."""

import heapq
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, filterfalse

from ..cache.context import ReqContext
from ..observe.breakdown import Breakdown
from .request import Owner, TierRequest

# The fetch starts when this share of the pause has passed, since a hint is only about right.
_FETCHED_AT = 0.7
# These bound our memory, which is mostly the requests' keys.
_MOST_RETURNS, _MOST_CHUNKS = 10_000, 1 << 20


@dataclass(eq=False, slots=True)
class Expected:
    """Stands in for a request that will begin with all of an earlier one."""

    context: ReqContext
    last: Owner
    length: int
    barred_localities: Container[str | None] = ()
    overdue_at: float = math.inf
    breakdown: Breakdown = field(default_factory=Breakdown)
    awaits_prefill: bool = False

    def owner(self) -> Owner:
        return self.last

    def device_hit(self) -> int:
        return 0

    def loadable_tokens(self) -> int:
        return self.length

    def may_load_from(self, locality: str | None) -> bool:
        return locality not in self.barred_localities


class Returns:
    def __init__(self, localities: set[str | None]) -> None:
        self._localities = localities
        self._heap: list[tuple[float, int, Expected]] = []
        self._serial = count()
        self._chunks = 0

    def add(self, request: TierRequest, in_s: float, now: float) -> bool:
        """Returns False if too many are remembered already."""
        owner = request.owner()
        if len(self._heap) >= _MOST_RETURNS or self._chunks + len(owner.keys) > _MOST_CHUNKS:
            return False
        context = replace(request.context, kv_hints=None)
        entry = Expected(
            context,
            owner._replace(context=context),
            request.length,
            set(filterfalse(request.may_load_from, self._localities)),
            now + 2 * in_s,
        )
        heapq.heappush(self._heap, (now + in_s * _FETCHED_AT, next(self._serial), entry))
        self._chunks += len(owner.keys)
        return True

    def take_due(self, now: float) -> Iterator[TierRequest]:
        while self._heap and self._heap[0][0] <= now:
            entry = heapq.heappop(self._heap)[2]
            self._chunks -= len(entry.last.keys)
            if now < entry.overdue_at:  # An idle engine takes no steps, so it may be long past.
                yield entry

    def clear(self) -> None:
        self._heap.clear()
        self._chunks = 0
