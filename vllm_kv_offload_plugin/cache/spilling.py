"""Follows finished requests through the device's own cache, so that RAM need not mirror it.

The device keeps a freed block's contents until it hands the block on. So a finished request's
attention KV stays there *unspilled* for a while. When the device runs short, the policy chooses
what it gives up next, and RAM takes that if it is worth more than something else in RAM.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .context import ReqContext
from .host_cache import HostCache, Sighting
from .keys import Keys
from .prefixes.tree import Run

# Of the device. A request larger than this leaves so little free that it is stored as it runs.
_LARGEST_MARGIN = 0.5
# From ordering a copy to its report, with steps in flight.
_STEPS_TO_COPY = 3
# From this many times the device, RAM loses little by holding a copy of all of it.
_MIRRORED_FROM = 32


@dataclass(eq=False, slots=True)
class Unspilled:
    """The end of a finished request, back to where a later request has used it."""

    keys: Keys
    tip: Run
    """The last of its runs that are still unspilled."""
    blocks: Any
    """What the scheduler needs to find it on the device."""
    other_chunks: float
    """What its windows and states take of the device."""
    chunks: int = 0


class Spilling:
    def __init__(self, cache: HostCache, device_chunks: int) -> None:
        self._cache, self._index, self.device_chunks = cache, cache.index, device_chunks
        self.is_on = cache.capacity_chunks < _MIRRORED_FROM * device_chunks
        self._largest_margin = int(device_chunks * _LARGEST_MARGIN)
        self._unspilled: dict[Unspilled, None] = {}
        self.chunks = 0.0
        """What all unspilled requests take of the device."""
        self._demanded = 0.0
        self._peaks: deque[tuple[int, float]] = deque()
        """Falling demands, each with the total demand at which it no longer counts."""
        self.margin = 0
        """How many chunks the device should be able to hand on without losing an unspilled one."""

    def _trust_device(self, is_trusted: bool) -> None:
        """Not before it is full. Until then RAM stores and evicts as if it had no cache."""
        index = self._index
        if is_trusted != index.trusts_device:
            index.trusts_device = is_trusted
            for run in chain.from_iterable(each.tip.path() for each in self._unspilled):
                if run in index.victims.offered:
                    index.rank(run)

    def note_demand(self, at_once: float, computed: float, earlier: float = 0) -> None:
        """One step takes this many chunks of the device: some at once, and a slice of a prefill.

        The steps since the last call took `earlier` in all.

        A margin costs memory for as long as it stands, and a burst beyond it costs the excess once.
        The two balance at the largest demand in the time that it takes to turn RAM over.
        """
        self._demanded += at_once + computed + earlier
        chunks, peaks = math.ceil(at_once + computed * _STEPS_TO_COPY), self._peaks
        while peaks and peaks[-1][0] <= chunks:
            peaks.pop()
        peaks.append((chunks, self._demanded + self._cache.capacity_chunks))
        while peaks[0][1] < self._demanded:
            peaks.popleft()
        self.margin = min(peaks[0][0], self._largest_margin)

    # A running request.

    def started(self, context: ReqContext) -> None:
        if self.is_on and (lease := self._cache.lease_of(context)):
            for run in lease.tip.path() if self._unspilled else ():
                self._set(run, None)
            lease.leaves_to_device = self._index.trusts_device

    def leaves_to_device(self, context: ReqContext) -> bool:
        """Whether RAM takes none of its attention KV now."""
        lease = self._cache.lease_of(context)
        if lease is None or not lease.leaves_to_device:
            return False
        self._cache.idle_if_unneeded(lease)
        return self._cache.is_full

    def store_now(self, context: ReqContext, admitted: int) -> bool:
        """Let its stores evict, since the device will not be able to keep it.

        Returns whether that is news, so that its chunks should be offered again.
        """
        lease = self._cache.lease_of(context)
        if lease is None or not lease.leaves_to_device:
            return False
        lease.leaves_to_device, lease.sighting = False, Sighting(fork=0, admitted=admitted)
        return True

    def finished(
        self, keys: Keys, chunks: int, context: ReqContext, blocks: Any, other_chunks: float
    ) -> None:
        """Before `request_finished`: the device keeps the request's first `chunks`."""
        if not self._cache.lease_of(context):
            return
        run, index = self._cache.lease(keys, chunks, context).tip, self._index
        if run.end > chunks:
            run = index.reach(index.root, keys, chunks)
        unspilled = Unspilled(keys, run, blocks, other_chunks)
        while run.parent and run.running == 1:  # The others are left by their last user.
            self._set(run, unspilled)
            run = run.parent
        if unspilled.chunks:
            self._unspilled[unspilled] = None
            self.chunks += other_chunks

    def _set(self, run: Run, unspilled: Unspilled | None) -> None:
        assert run.parent is not None
        if earlier := run.unspilled:
            earlier.chunks -= run.length
            self.chunks -= run.length
            run.parent.unspilled_children -= 1
            if not earlier.chunks:
                del self._unspilled[earlier]
                self.chunks -= earlier.other_chunks
            elif earlier.tip is run:
                earlier.tip = run.parent
        if unspilled:
            unspilled.chunks += run.length
            self.chunks += run.length
            run.parent.unspilled_children += 1
        run.unspilled = unspilled

    # What the device gives up.

    @property
    def oldest(self) -> Unspilled | None:
        """The one that the device would hand on first, if it were left to itself."""
        return next(iter(self._unspilled), None)

    def take_lost(self, unspilled: Unspilled) -> range:
        """The device has lost its end, to a burst or a reset. Returns its own chunks."""
        own = self._take([run for run in unspilled.tip.path() if run.unspilled is unspilled])
        if not self._unspilled:
            self._trust_device(False)
        return own

    def take_dead_ends(self) -> Iterator[tuple[Unspilled, range]]:
        """What the device should give up now, so that the tree can forget it."""
        while dead_ends := self._index.unspilled_dead_ends:
            if (run := dead_ends.pop()).unspilled and not run.children:
                yield run.unspilled, self._take([run])

    def take_surplus(self, free_chunks: float) -> tuple[Unspilled, range] | None:
        """What the device should give up next, while it lacks its margin."""
        if free_chunks - self.chunks >= self.margin:
            return None
        accounts = range(len(self._index.accounts.all))
        if (run := self._index.device_victims.choose(accounts, self._index.now)) is None:
            return None
        self._trust_device(True)
        own, branch = run.unspilled, [run]
        while (upper := branch[-1].parent) and upper.unspilled is own and len(upper.children) == 1:
            branch.append(upper)
        return own, self._take(branch[::-1])

    def _take(self, runs: list[Run]) -> range:
        """From now on, RAM's copy of them is no duplicate."""
        assert runs[0].parent is not None
        for run in reversed(runs):
            self._set(run, None)
            self._index.rank(run)
        if runs[0].parent.unspilled:
            self._index.rank(runs[0].parent)
        return range(runs[0].start, runs[-1].end)

    def tidy(self, keys: Keys, chunks: int) -> None:
        """After what was taken has been offered to RAM: drop what can't be resumed without it."""
        if self._cache.layout.is_hybrid:
            self._index.trim(self._index.root.follow(keys, chunks)[0])
        self._index.forget()
