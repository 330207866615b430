"""RAM, as the rest of the scheduler half sees it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .allocator import Allocator, OnStored
from .context import Purpose, ReqContext
from .forecast.hints import Hints
from .forecast.history import History
from .forecast.other_sizes import OtherSizes
from .forecast.pauses import Pauses
from .groups import KVGroup
from .host_cache import HostCache, Sighting
from .keys import Keys
from .manager import OffloadingManager
from .pins import Pins
from .prefixes.queue import Queue
from .spilling import Spilling


class Usage(NamedTuple):
    used_frames: int
    resident_chunks: int
    withheld_frames: int
    evicted_chunks: tuple[int, ...]
    """Since it was last taken: those that one request had contained, and that more had."""


class Ram:
    """Passes each request to the managers of all groups."""

    def __init__(
        self,
        cache: HostCache,
        create_manager: Callable[[KVGroup, HostCache], OffloadingManager] = OffloadingManager,
        *,
        retained_share: float = 0.0,
        on_stored: OnStored | None = None,
        device_chunks: int = 0,
        frame_bytes: Sequence[int] = (1,),
    ) -> None:
        """With `device_chunks`, the size of the device's cache, RAM may leave KV to that cache."""
        self._cache = cache
        self.queue = Queue(cache.index)
        self.layout, self.frame_bytes = cache.layout, sum(frame_bytes)
        """Over all ranks."""
        self.pool_count = len(frame_bytes)
        self.total_frames = cache.pool.total
        self.capacity_chunks, self.capacity_tokens = cache.capacity_chunks, cache.capacity_tokens
        self.block_frames = cache.block_frames
        self.managers = [create_manager(group, cache) for group in self.layout.groups]
        self.slots = Allocator(cache, self.managers, on_stored)
        self.spilling = Spilling(cache, device_chunks)
        self.hints = Hints(cache, retained_share)
        self.history = History(cache)
        self.tails, self.pins = cache.tails, Pins(cache)
        self.other_sizes = OtherSizes(cache, device_chunks)
        self.attention_chunks, self.point_chunks = cache.attention_chunks, cache.point_chunks
        self.pauses = Pauses(cache, cache.attention_chunks + device_chunks)

    @property
    def now(self) -> float:
        """The time in seconds. The owner keeps it current."""
        return self._cache.index.now

    @now.setter
    def now(self, now: float) -> None:
        self._cache.index.now = now

    @property
    def free_frames(self) -> int:
        return self._cache.pool.free_count

    def step(self, depth_cost: float = 0.0) -> None:
        """Upkeep, in each step that is planned.

        Each token before it adds `depth_cost` to the time that a token takes to compute.
        """
        self.hints.expire()
        index = self._cache.index
        index.worth.depth_cost = depth_cost * self.layout.chunk_tokens
        index.policy.step(index.now)

    def reset(self) -> None:
        self.hints.release_all()
        self._cache.reset()
        self.queue = Queue(self._cache.index)
        self.spilling = Spilling(self._cache, self.spilling.device_chunks)
        self.pauses.forget_open()
        for manager in self.managers:
            manager.reset()

    def shutdown(self) -> None:
        for manager in self.managers:
            manager.shutdown()

    def expect(self, keys: Keys, chunks: int, context: ReqContext, at_front: bool = False) -> None:
        """The request has joined the queue, and may load its first `chunks`."""
        self.queue.join(
            keys, min(chunks, len(keys), self.capacity_chunks), context, at_front=at_front
        )

    def answers(
        self, keys: Keys, context: ReqContext, purpose: Purpose = Purpose.DEVICE
    ) -> list[bytes]:
        """For each group, an `Answer` for each block."""
        return [manager.lookup(keys, context, purpose=purpose) for manager in self.managers]

    def admitted(self, keys: Keys, context: ReqContext, purpose: Purpose = Purpose.DEVICE) -> float:
        """How many of the first chunks the managers let be kept, whatever the size of RAM."""
        chunks = min(manager.admit(keys, context, purpose=purpose) for manager in self.managers)
        return chunks if chunks < self.capacity_chunks else math.inf

    def touch(self, keys: Keys, context: ReqContext) -> Sighting:
        sightings = [manager.touch(keys, context) for manager in self.managers]
        self.queue.leave(context)
        self.spilling.started(context)
        return min(sightings, key=lambda sighting: sighting.admitted)

    def request_preempted(self, context: ReqContext) -> None:
        for manager in self.managers:
            manager.request_preempted(context)

    def request_finished(self, context: ReqContext) -> None:
        self.queue.leave(context)
        for manager in self.managers:
            manager.request_finished(context)

    def take_usage(self) -> Usage:
        index, used = self._cache.index, self.total_frames - self.free_frames
        evicted, index.evicted_chunks = index.evicted_chunks, [0, 0]
        return Usage(used, index.resident_chunks, self.slots.withheld_frames, (*evicted,))
