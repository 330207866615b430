"""Serves requests from a cache as the scheduler half does, with copies that end at once."""

from .context import ReqContext
from .host_cache import HostCache, Slots
from .keys import Keys
from .lookup import longest_ready
from .manager import OffloadingManager


class Replay:
    def __init__(self, cache: HostCache) -> None:
        self.cache = cache
        self.managers = [OffloadingManager(group, cache) for group in cache.layout.groups]
        self.written_frames = 0

    def hit(self, keys: Keys, context: ReqContext) -> int:
        """In chunks."""
        layout = self.cache.layout
        answers = [manager.lookup(keys, context) for manager in self.managers]
        return (
            longest_ready(layout, answers, 0, len(keys) * layout.chunk_tokens)
            // layout.chunk_tokens
        )

    def start(self, keys: Keys, context: ReqContext) -> list[Slots]:
        """Returns the request's stores in flight."""
        fork, admitted = min(manager.touch(keys, context) for manager in self.managers)
        self.cache.index.policy.step(self.cache.now)
        end = min(len(keys), admitted)
        stores = []
        for manager in sorted(self.managers, key=lambda manager: manager.group.is_sparse):
            points = {min(fork, end), end} if manager.group.is_sparse else {end}
            for point in sorted(points - {0}):
                blocks = manager.group.needed_blocks(point * self.cache.layout.chunk_tokens)
                stores += manager.prepare_store(keys, blocks, context)
        return stores

    def complete(self, stores: list[Slots], context: ReqContext) -> None:
        for slots in stores:
            self.managers[slots.group].complete_store(slots, context, written=len(slots.blocks))
            self.written_frames += len(slots.frames)

    def finish(self, context: ReqContext) -> None:
        for manager in self.managers:
            manager.request_finished(context)

    def serve(self, keys: Keys, context: ReqContext, now: float) -> int:
        self.cache.now = now
        hit = self.hit(keys, context)
        self.complete(self.start(keys, context), context)
        self.finish(context)
        return hit
