"""The one owner of RAM. The rest of the scheduler half reaches the cache only through this."""

import math
from collections.abc import Callable, Hashable, Iterable
from inspect import Parameter, signature
from typing import Any, NamedTuple

from .context import Purpose, ReqContext
from .groups import KVGroup
from .history import History, history_of
from .host_cache import HostCache, Lease, Sighting, Slots
from .keys import Keys
from .manager import OffloadingManager
from .parking import Parking
from .queue import Queue
from .retention import Retentions
from .spacing import spaced_points
from .tails import Tail

OnStored = Callable[[Any, int, range], None]
"""Gets the `origin` that `complete_store` was given, a group, and blocks that are now hits."""

# RAM that is this many times the device loses little by holding a copy of all of it.
_MIRRORED_FROM = 32
# The sooner a conversation is due the more it is worth, which a client must not push without end.
_SOONEST_S = 1.0
_TRAFFIC_METHODS = ("lookup", "prepare_load", "complete_load", "prepare_store", "complete_store")


class Usage(NamedTuple):
    used_frames: int
    resident_chunks: int
    quarantined_frames: int


class Appraisal(NamedTuple):
    value: float
    """As the policy sees it."""
    has_come_back: bool
    """Whether an earlier request had at least half of it."""


class Ram:
    """Passes each request to the managers of all groups, and answers for the pool as a whole."""

    def __init__(
        self,
        cache: HostCache,
        create_manager: Callable[[KVGroup, HostCache], OffloadingManager] = OffloadingManager,
        *,
        retained_share: float = 0.0,
        on_stored: OnStored | None = None,
        device_chunks: int = 0,
    ) -> None:
        """With `device_chunks`, the size of the device's cache, RAM may leave KV to that cache."""
        self._cache = cache
        self._on_stored = on_stored
        self._retentions = Retentions(cache, retained_share)
        self._quarantined_frames = 0
        self._reported: tuple[int, int, int] | None = None
        self.layout = cache.layout
        self.total_frames = cache.pool.total
        self.capacity_chunks, self.capacity_tokens = cache.capacity_chunks, cache.capacity_tokens
        self.block_frames = [shape.block_frames for shape in cache.shapes]
        self._chunk_frames = cache.frames_to_resume(1)
        self.stored_frames = 0
        """Since the start."""
        self.managers = [create_manager(group, cache) for group in self.layout.groups]
        """For the device's traffic, which is the default `purpose`."""
        self.tier_managers = [
            manager if _takes_purpose(manager) else OffloadingManager(manager.group, cache)
            for manager in self.managers
        ]
        self.spills = (
            self.capacity_chunks < _MIRRORED_FROM * device_chunks
            and self.tier_managers == self.managers
            and len(cache.index.accounts.all) == 1
            # vLLM frees windows and states without notice, so they can't wait.
            and not any(group.is_sparse for group in self.layout.groups)
        )
        """Whether KV is stored only shortly before the device drops it, once RAM is full."""
        self.tails = cache.tails
        # Tails pass no manager and are charged to no tenant, so they would get around both.
        self.may_keep_tails = len(cache.index.accounts.all) == 1 and all(
            type(manager) is OffloadingManager for manager in self.managers
        )
        self._device_chunks = device_chunks
        self._follow_index()

    def _follow_index(self) -> None:
        self._queue = Queue(self._cache.index)
        self.parking = Parking(self._cache.index, self._device_chunks, self.capacity_chunks)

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
        self._follow_index()
        for manager in self.managers:
            manager.reset()

    def shutdown(self) -> None:
        for manager in self.managers:
            manager.shutdown()

    # A request's life.

    def expect(self, keys: Keys, chunks: int, context: ReqContext, at_front: bool = False) -> None:
        """The request has joined the queue, and may load its first `chunks`."""
        self._queue.join(
            keys, min(chunks, len(keys), self.capacity_chunks), context, at_front=at_front
        )

    def preview(self, keys: Keys, context: ReqContext) -> Sighting:
        """What `touch` would return now. Changes nothing."""
        admitted = min(manager.admit(keys, context) for manager in self.managers)
        return Sighting(self._cache.fork(keys, context), min(admitted, self.capacity_chunks))

    def resume_points(
        self, keys: Keys, context: ReqContext, hit: int, end: int, *, keeps_end: bool = False
    ) -> set[int]:
        """Where to keep windows and states, for a prompt that hits `hit` of `end` chunks.

        Call it before `touch`. A full RAM keeps none at `end` if next turns tend to part before
        it, unless it `keeps_end`.
        """
        cache, rewrites = self._cache, self._cache.rewrites
        # An eviction frees a whole branch, but the next requests will need that room.
        spare = 0 if cache.index.has_evicted else cache.pool.free_count
        spare -= cache.frames_to_resume(end)
        tokens = max(context.prompt_tokens, end * self.layout.chunk_tokens)  # A session's grows.
        next_turn = min(max(rewrites.best_point(tokens), hit) or end, end)
        points = {next_turn, *spaced_points(self.layout, self.block_frames, hit, end, spare)}
        if spare > 0 or keeps_end:
            points.add(end)
        if spare > 0 or not rewrites.is_usual(*cache.last_seen(keys)):
            points.add(cache.fork(keys, context))
        return points - {0}

    def touch(self, keys: Keys, context: ReqContext) -> Sighting:
        sightings = [manager.touch(keys, context) for manager in self.managers]
        self._queue.leave(context)
        if self.spills and (lease := self._lease_of(context)):
            self.parking.in_use(lease.tip)
            lease.may_evict = not self.parking.trusts_device
        return min(sightings, key=lambda sighting: sighting.admitted)

    def _lease_of(self, context: ReqContext) -> Lease | None:
        lease = self._cache.leases.get(context)
        return lease if lease and self._cache.is_current(lease) else None

    def leave_to_device(self, context: ReqContext) -> bool:
        """If a running request can store nothing, RAM may also drop what it has loaded.

        Returns whether that is so. It then has nothing to offer, until `store_now`.
        """
        lease = self._lease_of(context)
        if lease is None or lease.may_evict:
            return False
        if lease.holders == 1 and self._cache.pool.free_count < self._chunk_frames:
            lease.set_idle(True)
        return lease.is_idle

    def store_now(self, context: ReqContext, admitted: int) -> bool:
        """Let a running request's stores evict, since the device will have no room to keep it.

        Returns whether that is news, so that its chunks should be offered again.
        """
        lease = self._lease_of(context)
        if lease is None or lease.may_evict:
            return False
        lease.may_evict, lease.sighting = True, Sighting(fork=0, admitted=admitted)
        return True

    def park(self, keys: Keys, chunks: int, context: ReqContext, cargo: Any) -> None:
        """Before `request_finished`: the device keeps the request's first `chunks`."""
        if self._lease_of(context):
            tip, index = self._cache.lease(keys, chunks, context).tip, self._cache.index
            if tip.end > chunks:
                tip = index.reach(index.root, keys, chunks)
            self.parking.park(tip, keys, context, cargo)

    def foresee(self, context: ReqContext, returns_in_s: float) -> None:
        """Take a running request's word on when its conversation returns. Infinity is never."""
        if not (lease := self._lease_of(context)) or not (branch := lease.own_branch()):
            return
        if returns_in_s < math.inf:
            self._cache.index.policy.expected(branch, max(returns_in_s, _SOONEST_S), self.now)
        else:
            for run in branch:
                run.is_finished = True

    def request_preempted(self, context: ReqContext) -> None:
        for manager in self.managers:
            manager.request_preempted(context)

    def request_finished(self, context: ReqContext) -> None:
        self._queue.leave(context)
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

    def prepare_tail(
        self, key: bytes, chunks: int, frames: int, context: ReqContext
    ) -> Tail | None:
        """Reserve room for what follows a running request's first `chunks`."""
        cache, tails, lease = self._cache, self.tails, self._lease_of(context)
        if key in tails or not (lease and lease.sighting and lease.sighting.admitted > chunks):
            return None
        tails.give_way(frames, keep=tails.share - frames)
        if tails.frames + frames <= tails.share:
            cache.index.make_room(frames, lease.account, None)
        return tails.prepare_store(key, frames) if cache.pool.free_count >= frames else None

    def quarantine(self, all_slots: Iterable[Slots | Tail]) -> None:
        """Keep frames that a stuck copy may still touch from being reused."""
        for slots in all_slots:
            self._cache.pool.hold(slots.frames)
            self._quarantined_frames += len(slots.frames)

    def end_quarantine(self, all_slots: Iterable[Slots | Tail]) -> None:
        for slots in all_slots:
            self._cache.pool.release(slots.frames)
            self._quarantined_frames -= len(slots.frames)

    # Spills and the tiers' traffic, which come before a request runs or after it has ended.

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
        if purpose is not Purpose.TIER_WRITE:
            lease.sighting = Sighting(fork=0, admitted=chunks)
            lease.declinable = purpose is Purpose.SPILL
            lease.is_use = purpose is not Purpose.SPILL

    def prepare_spill(
        self, keys: Keys, chunks: int, context: ReqContext, intact_end: Callable[[range], int]
    ) -> list[Slots]:
        """Reserve room for what RAM lacks of a finished request, as far as the policy wants it.

        `intact_end` gets the chunks that RAM lacks, and says how far the device still has them.
        """
        index, chunks = self._cache.index, min(chunks, self.capacity_chunks)
        tip, known = index.root.follow(keys, chunks)
        held = min(known, index.resumable_end(tip))
        if held == chunks or (chunks := intact_end(range(held, chunks))) == held:
            index.forget()  # The path is parked no more, so it may be beyond the history's bound.
            return []
        self.hold(keys, chunks, context, Purpose.SPILL)
        stores = []
        for manager, shape in zip(self.managers, self._cache.shapes, strict=True):
            blocks = range(held * shape.chunk_blocks, chunks * shape.chunk_blocks)
            stores += manager.prepare_store(keys, blocks, context, purpose=Purpose.SPILL)
        self.let_go(context, Purpose.SPILL)
        return stores

    def let_go(self, context: ReqContext, purpose: Purpose) -> None:
        self._cache.pause(context, purpose)

    def may_store_all(self, keys: Keys, context: ReqContext) -> bool:
        """Whether only RAM's size limits a running request's stores: no filter, and no reset."""
        is_admitted = self.preview(keys, context).admitted >= self.capacity_chunks
        return is_admitted and self._lease_of(context) is not None

    def appraise(self, keys: Keys, chunks: int) -> Appraisal:
        """Of the first `chunks` of a request that has run."""
        index = self._cache.index
        tip, known = index.root.follow(keys, chunks)
        seen_again = max((run.end for run in tip.path() if run.sightings > 1), default=0)
        value = index.policy.value(self._cache.appraise(tip), index.now) if known else 0.0
        return Appraisal(value, 2 * min(seen_again, known) >= chunks)

    def take_everything(self, is_wanted: bool) -> None:
        """Whether to store even what the policy would decline, since a tier will take it."""
        self._cache.may_decline = not is_wanted

    # For the metrics.

    def usage(self) -> Usage:
        cache = self._cache
        used = self.total_frames - cache.pool.free_count
        return Usage(used, cache.index.resident_chunks, self._quarantined_frames)

    def take_news(self) -> tuple[Usage, list[int]] | None:
        """None if nothing has changed since the last call, as in most steps.

        The list counts evicted chunks: that one request had contained, and that more had.
        """
        index = self._cache.index
        state = self._cache.pool.free_count, index.resident_chunks, self._quarantined_frames
        if state == self._reported and index.evicted_chunks == [0, 0]:
            return None
        self._reported = state
        evicted, index.evicted_chunks = index.evicted_chunks, [0, 0]
        return self.usage(), evicted


def _takes_purpose(manager: OffloadingManager) -> bool:
    """A manager whose methods have no `purpose` expects no call outside a request's run."""
    return all(
        any(
            parameter.name == "purpose" or parameter.kind is Parameter.VAR_KEYWORD
            for parameter in signature(getattr(manager, name)).parameters.values()
        )
        for name in _TRAFFIC_METHODS
    )
