"""The one owner of RAM. The rest of the scheduler half reaches the cache only through this."""

from collections.abc import Callable, Hashable, Iterable
from inspect import Parameter, signature
from typing import Any, NamedTuple

from .context import Purpose, ReqContext
from .groups import KVGroup
from .history import History, history_of
from .host_cache import HostCache, Sighting, Slots
from .keys import Keys
from .manager import OffloadingManager
from .retention import Retentions

OnStored = Callable[[Any, int, range], None]
"""Gets the `origin` that `complete_store` was given, a group, and blocks that are now hits."""

_TRAFFIC_METHODS = ("lookup", "prepare_load", "complete_load", "prepare_store", "complete_store")


class Usage(NamedTuple):
    used_frames: int
    resident_chunks: int
    quarantined_frames: int


class Ram:
    """Passes each request to the managers of all groups, and answers for the pool as a whole."""

    def __init__(
        self,
        cache: HostCache,
        create_manager: Callable[[KVGroup, HostCache], OffloadingManager] = OffloadingManager,
        *,
        retained_share: float = 0.0,
        on_stored: OnStored | None = None,
    ) -> None:
        self._cache = cache
        self._on_stored = on_stored
        self._retentions = Retentions(cache, retained_share)
        self._quarantined_frames = 0
        self.layout = cache.layout
        self.total_frames = cache.pool.total
        self.capacity_chunks, self.capacity_tokens = cache.capacity_chunks, cache.capacity_tokens
        self.block_frames = [shape.block_frames for shape in cache.shapes]
        self.stored_frames = 0
        """Since the start."""
        self.managers = [create_manager(group, cache) for group in self.layout.groups]
        """For the device's traffic, which is the default `purpose`."""
        self.tier_managers = [
            manager if _takes_purpose(manager) else OffloadingManager(manager.group, cache)
            for manager in self.managers
        ]

    @property
    def now(self) -> float:
        """The time in seconds. The owner keeps it current."""
        return self._cache.index.now

    @now.setter
    def now(self, now: float) -> None:
        self._cache.index.now = now

    def step(self) -> None:
        """Upkeep, once in each of the engine's steps."""
        self._retentions.expire()
        index = self._cache.index
        index.policy.step(index.now)

    def reset(self) -> None:
        self._retentions.clear()
        self._cache.reset()
        for manager in self.managers:
            manager.reset()

    def shutdown(self) -> None:
        for manager in self.managers:
            manager.shutdown()

    # A request's life.

    def preview(self, keys: Keys, context: ReqContext) -> Sighting:
        """What `touch` would return now. Changes nothing."""
        admitted = min(manager.admit(keys, context) for manager in self.managers)
        return Sighting(self._cache.fork(keys, context), min(admitted, self.capacity_chunks))

    def touch(self, keys: Keys, context: ReqContext) -> Sighting:
        sightings = [manager.touch(keys, context) for manager in self.managers]
        return min(sightings, key=lambda sighting: sighting.admitted)

    def request_preempted(self, context: ReqContext) -> None:
        for manager in self.managers:
            manager.request_preempted(context)

    def request_finished(self, context: ReqContext) -> None:
        for manager in self.managers:
            manager.request_finished(context)

    def history(self, keys: Keys, hit_tokens: int) -> History | None:
        """What became of a request's chunks. None if none beyond the hit was ever seen."""
        return history_of(self._cache, keys, hit_tokens)

    def retain(self, name: Hashable, keys: Keys, chunks: int, ttl_s: float) -> bool:
        return self._retentions.retain(name, keys, chunks, ttl_s)

    def end_retention(self, name: Hashable) -> None:
        self._retentions.release(name)

    # Copies.

    def complete_store(
        self, slots: Slots, context: ReqContext, written: int, origin: Any, purpose: Purpose
    ) -> None:
        self.stored_frames += written * self.block_frames[slots.group]
        # First, since the manager may remove the blocks again at once.
        if origin and self._on_stored and self._cache.is_current(slots._lease):
            self._on_stored(origin, slots.group, slots.blocks[:written])
        if purpose is Purpose.DEVICE:
            self.managers[slots.group].complete_store(slots, context, written=written)
        else:
            manager = self.tier_managers[slots.group]
            manager.complete_store(slots, context, written=written, purpose=purpose)

    def quarantine(self, all_slots: Iterable[Slots]) -> None:
        """Keep frames that a stuck copy may still touch from being reused."""
        for slots in all_slots:
            self._cache.pool.hold(slots.frames)
            self._quarantined_frames += len(slots.frames)

    def end_quarantine(self, all_slots: Iterable[Slots]) -> None:
        for slots in all_slots:
            self._cache.pool.release(slots.frames)
            self._quarantined_frames -= len(slots.frames)

    # The tiers' traffic, which comes before a request runs or after it has ended.

    def tier_answers(self, keys: Keys, context: ReqContext, purpose: Purpose) -> list[bytes]:
        return [manager.lookup(keys, context, purpose=purpose) for manager in self.tier_managers]

    def admit_read(self, keys: Keys, context: ReqContext) -> int:
        """How many of the first chunks may be read from a tier."""
        limits = (m.admit(keys, context, purpose=Purpose.TIER_READ) for m in self.managers)
        return min(self.capacity_chunks, *limits)

    def frames_to_hold(self, keys: Keys, chunks: int) -> int:
        """How many more frames `hold` would keep from eviction."""
        return self._cache.frames_to_lease(keys, chunks)

    def has_room_to_hold(self, frames: int) -> bool:
        return self._cache.has_room_to_lease(frames)

    def hold(self, keys: Keys, chunks: int, context: ReqContext, purpose: Purpose) -> None:
        """Keep the first chunks from eviction until `let_go`. It counts as no request."""
        lease = self._cache.lease(keys, chunks, context, purpose)
        if purpose is Purpose.TIER_READ:
            lease.sighting, lease.declinable = Sighting(fork=0, admitted=chunks), False

    def let_go(self, context: ReqContext, purpose: Purpose) -> None:
        self._cache.pause(context, purpose)

    def take_everything(self, is_wanted: bool) -> None:
        """Whether to store even what the policy would decline, since a tier will take it."""
        self._cache.may_decline = not is_wanted

    # For the metrics.

    def usage(self) -> Usage:
        cache = self._cache
        used = self.total_frames - cache.pool.free_count
        return Usage(used, cache.index.resident_chunks, self._quarantined_frames)

    def take_evictions(self) -> list[int] | None:
        """Chunks evicted since the last call: that one request had contained, and that more had."""
        index = self._cache.index
        if not any(evicted := index.evicted_chunks):
            return None
        index.evicted_chunks = [0, 0]
        return evicted


def _takes_purpose(manager: OffloadingManager) -> bool:
    """A manager whose methods have no `purpose` expects no call outside a request's run."""
    return all(
        any(
            parameter.name == "purpose" or parameter.kind is Parameter.VAR_KEYWORD
            for parameter in signature(getattr(manager, name)).parameters.values()
        )
        for name in _TRAFFIC_METHODS
    )
