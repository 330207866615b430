"""Issues all slots, through the groups' managers, and takes them back."""

from collections.abc import Callable, Sequence
from typing import Any

from .context import Purpose, ReqContext
from .erasures import Erasures
from .frames import Frames
from .host_cache import HostCache, Sighting, Slots, Use
from .keys import Keys
from .manager import OffloadingManager
from .tails import Tail

OnStored = Callable[[Any, int, range], None]
"""Gets the `origin` that `settle` was given, a group, and blocks that are now hits."""


class Allocator:
    def __init__(
        self, cache: HostCache, managers: Sequence[OffloadingManager], on_stored: OnStored | None
    ) -> None:
        self._cache, self._managers, self._on_stored = cache, managers, on_stored
        self.erasures = Erasures(cache)
        self.transit_frames = cache.pool.reserve
        self.stored_frames = 0
        """Since the start."""
        self.withheld_frames = 0

    def to_fill(
        self,
        keys: Keys,
        group: int,
        blocks: range,
        context: ReqContext,
        purpose: Purpose,
        lasting: bool = True,
    ) -> list[Slots]:
        """Cached slots for those of `blocks` that RAM lacks, as far as it wants them."""
        if self.erasures.covers(context):
            return []
        manager = self._managers[group]
        return manager.prepare_store(keys, blocks, context, lasting=lasting, purpose=purpose)

    def to_read(
        self, keys: Keys, group: int, blocks: range, context: ReqContext, purpose: Purpose
    ) -> Slots | None:
        """The cached slots of `blocks`, if RAM has them all."""
        is_leased = purpose is Purpose.DEVICE and context in self._cache.leases
        slots = self._managers[group].prepare_load(keys, blocks, context, purpose=purpose)
        if not is_leased:  # The slots alone keep the path.
            self._cache.pause(context, purpose)
        return slots

    def in_transit(
        self, group: int, blocks: range, context: ReqContext, purpose: Purpose
    ) -> Slots | None:
        return self._managers[group].take_slots(blocks, context, purpose=purpose)

    def for_tail(
        self, key: bytes, chunks: int, blocks: Sequence[range], context: ReqContext
    ) -> "Tail | None":
        """For each group's `blocks`, which follow a running request's first `chunks`."""
        cache, tails, lease = self._cache, self._cache.tails, self._cache.lease_of(context)
        if key in tails or not (lease and lease.sighting):
            return None
        if lease.sighting.admitted < max(chunks, 1):
            return None
        frames = sum(len(own) * n.block_frames for own, n in zip(blocks, cache.units, strict=True))
        tails.give_way(frames, keep=tails.share - frames)
        if tails.frames + frames <= tails.share:
            cache.index.evict(frames, lease.account, None)
        tail: list[Slots] = []
        for manager, own in zip(self._managers, blocks, strict=True):
            if not (slots := manager.take_slots(own, context, purpose=Purpose.TAIL)):
                tails.free(tail)
                return None
            tail.append(slots)
        tails.expect(key, tail)
        return tail

    def settle(self, slots: Slots, good: int, origin: Any = None) -> None:
        """Their transfer has ended, and their first `good` blocks are right. Tails live on."""
        cache, manager = self._cache, self._managers[slots.group]
        context, purpose = slots._context, slots._purpose
        if slots._use is Use.FILL:
            good *= not self.erasures.covers(context)
            self.stored_frames += good * cache.units[slots.group].block_frames
            # First, since the manager may remove the blocks again at once.
            if origin and self._on_stored and slots._lease and cache.is_current(slots._lease):
                self._on_stored(origin, slots.group, slots.blocks[:good])
            manager.complete_store(slots, context, written=good, purpose=purpose)
        elif slots._use is Use.READ:
            success = good == len(slots.blocks)
            manager.complete_load(slots, context, success=success, purpose=purpose)
        elif slots._use is Use.TRANSIT:
            cache.outside.remove(slots)
            cache.pool.free_from_transit(slots.frames)

    def withhold(self, frames: Frames) -> Callable[[], None]:
        """Issue these frames to nobody else, until the result is called."""

        def release() -> None:
            self._cache.pool.release(frames)
            self.withheld_frames -= len(frames)

        self._cache.pool.hold(frames)
        self.withheld_frames += len(frames)
        return release

    # A spill and a read from a tier fill slots for a request that is not running.

    def frames_to_lease(self, keys: Keys, chunks: int) -> int:
        """How many more frames `lease` would keep from eviction."""
        tip, known = self._cache.index.root.follow(keys, chunks)
        held = (run.start + run.resident for run in tip.path() if run.users and run.resident)
        leased = min(known, max(held, default=0))
        return self._cache.frames_to_resume(chunks) - leased * self._cache.dense_frames

    def can_lease(self, frames: int) -> bool:
        """An estimate, which leaves out the windows and states of other leases."""
        cache = self._cache
        return cache.index.leased_chunks * cache.dense_frames + frames <= cache.pool.total

    def lease(self, keys: Keys, chunks: int, context: ReqContext, purpose: Purpose) -> None:
        """Let the first chunks be filled, and keep them until `end_lease`. It is no sighting."""
        self._cache.lease(keys, chunks, context, purpose).sighting = Sighting(0, chunks)

    def end_lease(self, context: ReqContext, purpose: Purpose) -> None:
        self._cache.pause(context, purpose)
