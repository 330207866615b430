"""Serves requests from a cache as the scheduler half does, with copies that end at once."""

from typing import Any

from ..cache.context import Purpose, ReqContext
from ..cache.host_cache import HostCache, Slots
from ..cache.keys import Keys
from ..cache.lookup import longest_ready
from ..cache.manager import OffloadingManager
from ..cache.ram import Ram


class Replay:
    def __init__(self, cache: HostCache, create_manager: Any = OffloadingManager) -> None:
        self.cache = cache
        self.ram = Ram(cache, create_manager)
        self.managers = self.ram.managers

    def hit(self, keys: Keys, context: ReqContext) -> int:
        """In chunks."""
        layout, size = self.cache.layout, self.cache.layout.chunk_tokens
        return longest_ready(layout, self.ram.answers(keys, context), 0, len(keys) * size) // size

    def start(self, keys: Keys, context: ReqContext, hit: int = 0) -> list[Slots]:
        """Returns the request's stores in flight."""
        ram, groups, points = self.ram, self.cache.layout.groups, set[int]()
        if ram.layout.is_hybrid:
            end = int(min(len(keys), ram.admitted(keys, context), ram.capacity_chunks))
            points = ram.history.resume_points(keys, context, hit, end)
        end = min(len(keys), ram.touch(keys, context).admitted)
        ram.step()
        stores = []
        for group in sorted(groups, key=lambda group: group.is_sparse):
            for point in sorted(
                {min(p, end) for p in (points if group.is_sparse else {end})} - {0}
            ):
                blocks = group.needed_blocks(point * ram.layout.chunk_tokens)
                stores += ram.slots.to_fill(keys, group.index, blocks, context, Purpose.DEVICE)
        return stores

    def complete(self, stores: list[Slots]) -> None:
        for slots in stores:
            self.ram.slots.settle(slots, len(slots.blocks))

    def finish(self, context: ReqContext) -> None:
        self.ram.request_finished(context)

    def serve(self, keys: Keys, context: ReqContext, now: float) -> int:
        self.cache.now = now
        hit = self.hit(keys, context)
        self.complete(self.start(keys, context, hit))
        self.finish(context)
        return hit
