"""Serves requests from a cache as the scheduler half does, with copies that end at once."""

from operator import attrgetter
from typing import NamedTuple

from .context import Purpose, ReqContext
from .host_cache import HostCache, Slots
from .keys import Keys
from .lookup import longest_ready
from .ram import Ram


class Plan(NamedTuple):
    """What may be stored of a request, in chunks."""

    admitted: int
    points: set[int]


class Replay:
    def __init__(self, cache: HostCache, device_chunks: int = 0) -> None:
        self.cache = cache
        self.ram = Ram(cache, device_chunks=device_chunks)
        self.managers = self.ram.managers

    def hit(self, keys: Keys, context: ReqContext, on_device: int = 0) -> int:
        """In chunks."""
        layout, size = self.cache.layout, self.cache.layout.chunk_tokens
        answers = [manager.lookup(keys, context) for manager in self.managers]
        return longest_ready(layout, answers, on_device * size, len(keys) * size) // size

    def start(self, keys: Keys, context: ReqContext, hit: int = 0) -> list[Slots]:
        """Returns the request's stores in flight."""
        return self.store(keys, context, self.plan(keys, context, hit))

    def plan(self, keys: Keys, context: ReqContext, hit: int) -> Plan:
        points: set[int] = set()
        if any(manager.group.is_sparse for manager in self.managers):
            end = min(len(keys), self.ram.preview(keys, context).admitted)
            points = self.ram.resume_points(keys, context, hit, end)
        admitted = self.ram.touch(keys, context).admitted
        self.ram.step()
        return Plan(admitted, points)

    def store(self, keys: Keys, context: ReqContext, plan: Plan) -> list[Slots]:
        end = min(len(keys), plan.admitted)
        stores = []
        for manager in sorted(self.managers, key=lambda manager: manager.group.is_sparse):
            points = plan.points if manager.group.is_sparse else {end}
            for point in sorted({min(point, end) for point in points} - {0}):
                blocks = manager.group.needed_blocks(point * self.cache.layout.chunk_tokens)
                stores += manager.prepare_store(keys, blocks, context)
        return stores

    def complete(
        self, stores: list[Slots], context: ReqContext, purpose: Purpose = Purpose.DEVICE
    ) -> None:
        for slots in stores:
            self.ram.complete_store(slots, context, len(slots.blocks), None, purpose)

    def spill(self, keys: Keys, chunks: int, context: ReqContext) -> None:
        stores = self.ram.prepare_spill(keys, chunks, context, attrgetter("stop"))
        self.complete(stores, context, Purpose.SPILL)

    def finish(self, context: ReqContext) -> None:
        self.ram.request_finished(context)

    def serve(self, keys: Keys, context: ReqContext, now: float) -> int:
        self.cache.now = now
        hit = self.hit(keys, context)
        self.complete(self.start(keys, context, hit), context)
        self.finish(context)
        return hit
