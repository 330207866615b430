"""Follows finished requests through the device's own cache, so that RAM need not mirror it.

The device keeps a freed block's contents until it hands the block on. So a finished request's
KV is *parked* there for a while, and needs no copy in RAM. When the device runs short, the policy
chooses what it gives up next, and RAM takes that if it is worth more than something else in RAM.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .context import ReqContext
from .index import Index
from .keys import Keys
from .tree import Run

# Of the device. A request larger than this leaves so little room that it is stored as it runs.
_LARGEST_MARGIN = 0.5
# From ordering a copy to its report, with steps in flight.
_STEPS_TO_COPY = 3
# From this many times the device, bursts beyond any margin lose more hits than its room adds.
_LARGE_RAM = 8


@dataclass(eq=False, slots=True)
class Parked:
    """The end of a finished request, back to where a later request has used it."""

    keys: Keys
    context: ReqContext
    tip: Run
    """The last of its runs that are still parked."""
    cargo: Any
    """What the owner needs to find its blocks."""
    chunks: int = 0


class Parking:
    def __init__(self, index: Index, device_chunks: int, ram_chunks: int) -> None:
        self._index = index
        self._largest_margin = int(device_chunks * _LARGEST_MARGIN)
        self._parked: dict[Parked, None] = {}
        self.chunks = 0
        self._ram_chunks = ram_chunks
        self._is_ram_large = ram_chunks >= _LARGE_RAM * device_chunks
        self._chunks_to_mirror = 0.0
        """After such a burst, a large RAM stores early until it has turned over."""
        self._demanded = 0.0
        self._peaks: deque[tuple[int, float]] = deque()
        """Falling demands, each with the total demand at which it no longer counts."""
        self.margin = 0
        """How many chunks the device should be able to hand on without losing a parked one."""

    @property
    def trusts_device(self) -> bool:
        """Not before it is full. Until then RAM stores and evicts as if it had no cache."""
        return self._index.victims.trusts_device

    def _trust_device(self, is_trusted: bool) -> None:
        if is_trusted != self.trusts_device:
            victims = self._index.victims
            victims.trusts_device = is_trusted
            for run in chain.from_iterable(parked.tip.path() for parked in self._parked):
                if run in victims.offered:
                    victims.offer(run)

    def note_demand(self, loaded: float, computed: float) -> None:
        """One step takes this many chunks of the device: all of a load, and a slice of a prefill.

        A margin costs room for as long as it stands, and a burst beyond it costs the excess once.
        The two balance at the largest demand in the time that it takes to turn RAM over.
        """
        self._demanded += loaded + computed
        chunks, peaks = math.ceil(loaded + computed * _STEPS_TO_COPY), self._peaks
        while peaks and peaks[-1][0] <= chunks:
            peaks.pop()
        peaks.append((chunks, self._demanded + self._ram_chunks))
        while peaks[0][1] < self._demanded:
            peaks.popleft()
        self.margin = min(peaks[0][0], self._largest_margin)
        self._chunks_to_mirror -= computed
        if chunks > self._largest_margin and self._is_ram_large:
            self._chunks_to_mirror = self._ram_chunks
            self._trust_device(False)

    def park(self, tip: Run, keys: Keys, context: ReqContext, cargo: Any) -> None:
        """Call it while the request still has its lease, which includes `tip`."""
        parked, run = Parked(keys, context, tip, cargo), tip
        while run.users == 1:  # The others are still in use, and will be parked by their last user.
            assert run.parent is not None
            self._set(run, parked)
            run = run.parent
        if parked.chunks:
            self._parked[parked] = None

    def in_use(self, tip: Run) -> None:
        """A request runs on this path again."""
        for run in tip.path() if self._parked else ():
            self._set(run, None)

    def _set(self, run: Run, parked: Parked | None) -> None:
        assert run.parent is not None
        if earlier := run.parked:
            earlier.chunks -= run.length
            self.chunks -= run.length
            run.parent.parked_children -= 1
            if not earlier.chunks:
                del self._parked[earlier]
            elif earlier.tip is run:
                earlier.tip = run.parent
        if parked:
            parked.chunks += run.length
            self.chunks += run.length
            run.parent.parked_children += 1
        run.parked = parked

    @property
    def oldest(self) -> Parked | None:
        """The one that the device would hand on first, if it were left to itself."""
        return next(iter(self._parked), None)

    def take_lost(self, parked: Parked) -> range:
        """The device has lost its end, to a burst or a reset. Returns its own chunks."""
        own = self._take([run for run in parked.tip.path() if run.parked is parked])
        if not self._parked:
            self._trust_device(False)
        return own

    def give_up(self) -> None:
        """Nothing is left to spill of what was just taken, so it is mere history now."""
        self._index.forget()

    def take_surplus(self, free_chunks: int) -> tuple[Parked, range] | None:
        """The chunks that the device should give up next, while it lacks its margin."""
        if free_chunks - self.chunks >= self.margin:
            return None
        run = self._index.device_victims.choose([0], None, self._index.now)
        if run is None:
            return None
        self._trust_device(self._chunks_to_mirror <= 0)
        parked, branch = run.parked, [run]
        while (upper := branch[-1].parent) and upper.parked is parked and len(upper.children) == 1:
            branch.append(upper)
        return parked, self._take(branch[::-1])

    def _take(self, runs: list[Run]) -> range:
        """From now on, RAM's copy of them is no duplicate."""
        assert runs[0].parent is not None
        for run in reversed(runs):
            self._set(run, None)
            self._index.rank(run)
        if runs[0].parent.parked:
            self._index.rank(runs[0].parent)
        return range(runs[0].start, runs[-1].end)
