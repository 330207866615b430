"""Follows finished requests through the device's own cache, so that RAM need not mirror it.

The device hands on its free blocks in the order in which they were freed. So a finished request's
KV is *parked* there for a while, and needs no copy in RAM until shortly before its turn comes.
"""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from .context import ReqContext
from .index import Index
from .keys import Keys
from .tree import Run

# The margin would have covered the steps that took this share of the latest allocations. A larger
# one mirrors more of the device. With a smaller one, more is handed on before it has been copied.
_STEPS_REMEMBERED = 64
_SHARE_COVERED = 0.9
_LARGEST_MARGIN = 0.25


@dataclass(eq=False, slots=True)
class Parked:
    """The end of a finished request, back to where a later request has used it."""

    keys: Keys
    context: ReqContext
    tip: Run
    cargo: Any
    """What the owner needs to find its blocks."""
    chunks: int = 0


class Parking:
    def __init__(self, index: Index, device_chunks: int) -> None:
        self._index = index
        self._largest_margin = int(device_chunks * _LARGEST_MARGIN)
        self._parked: dict[Parked, None] = {}
        self._chunks = 0
        self._demands: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        self.margin = 0
        """How many chunks the device should be able to hand on without losing a parked one."""

    @property
    def is_device_full(self) -> bool:
        """Until it is, RAM stores and evicts as if the device had no cache."""
        return self._index.victims.trusts_device

    def _set_device_full(self, is_full: bool) -> None:
        if is_full != self.is_device_full:
            self._index.victims.trusts_device = is_full
            for run in chain.from_iterable(parked.tip.path() for parked in self._parked):
                self._index.rank(run)

    def note_demand(self, chunks: int) -> None:
        """The requests that one step has admitted need this much room on the device."""
        self._demands.append(chunks)
        demands = sorted(self._demands)
        totals = list(accumulate(demands))
        covered = demands[bisect_left(totals, totals[-1] * _SHARE_COVERED)]
        self.margin = min(covered, self._largest_margin)

    def park(self, tip: Run, keys: Keys, context: ReqContext, cargo: Any) -> int:
        """Call it while the request still has its lease, which ends at `tip`.

        Returns the chunk from which on it is not worth keeping, so that the device drops it first.
        """
        index = self._index
        is_room_short = index.has_evicted and self.is_device_full
        while is_room_short and tip.users == 1 and index.victims.would_decline(tip, index.now):
            assert tip.parent is not None
            tip = tip.parent
        parked, run = Parked(keys, context, tip, cargo), tip
        while run.users == 1:  # The others are still in use, and will be parked by their last user.
            assert run.parent is not None
            self._set(run, parked)
            run = run.parent
        if parked.chunks:
            self._parked[parked] = None
        return tip.end

    def in_use(self, tip: Run) -> None:
        """A request runs on this path again."""
        for run in tip.path() if self._parked else ():
            self._set(run, None)

    def _set(self, run: Run, parked: Parked | None) -> None:
        if earlier := run.parked:
            earlier.chunks -= run.length
            self._chunks -= run.length
            if not earlier.chunks:
                del self._parked[earlier]
        if parked:
            parked.chunks += run.length
            self._chunks += run.length
        run.parked = parked

    @property
    def oldest(self) -> Parked | None:
        return next(iter(self._parked), None)

    def is_short(self, free_chunks: int) -> bool:
        """Whether the oldest is within the margin of being handed on."""
        return bool(self._parked) and free_chunks - self._chunks < self.margin

    def take_oldest(self, is_short: bool = True) -> tuple[Parked, range]:
        """Also returns its own chunks. From now on, RAM's copy of them is no duplicate.

        Unless the device `is_short` of room, it has lost them to a reset.
        """
        self._set_device_full(is_short)
        parked = next(iter(self._parked))
        own = [run for run in parked.tip.path() if run.parked is parked]
        for run in own:
            self._set(run, None)
            self._index.rank(run)
        return parked, range(own[0].start, own[-1].end)
