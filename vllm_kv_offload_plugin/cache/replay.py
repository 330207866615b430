"""Serves requests from a cache as the scheduler half does, with copies that end at once."""

from operator import attrgetter

from .context import Purpose, ReqContext
from .host_cache import HostCache, Sighting, Slots
from .keys import Keys
from .lookup import longest_ready
from .ram import Ram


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
        sighting = self.ram.touch(keys, context)
        self.ram.step()
        return self.store(keys, context, sighting, hit)

    def store(self, keys: Keys, context: ReqContext, sighting: Sighting, hit: int) -> list[Slots]:
        fork, admitted = sighting
        end = min(len(keys), admitted)
        is_hybrid = any(manager.group.is_sparse for manager in self.managers)
        along = self.ram.points_along(hit, end) if is_hybrid else []
        stores = []
        for manager in sorted(self.managers, key=lambda manager: manager.group.is_sparse):
            points = {min(fork, end), *along, end} if manager.group.is_sparse else {end}
            for point in sorted(points - {0}):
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
