"""One KV group's view of the RAM cache."""

from .context import Purpose, ReqContext
from .frames import no_frames
from .groups import Kind, KVGroup
from .host_cache import HostCache, Lease, Sighting, Slots
from .keys import Keys
from .tree import HIT, LOOSE, MISS, PENDING, Run
from .view import CacheView

_DEVICE = Purpose.DEVICE


class OffloadingManager:
    """Decides for one group. It moves no bytes, and is called on the scheduler's thread only.

    `keys` are a request's chunk keys from its start, and `blocks` count this group's blocks from
    there. Every `Slots` that a `prepare_*` call returns is passed to its `complete_*` call once,
    which may be after `request_finished` or `reset`. Until then it is never evicted.

    Every call has the `context` of the request that it is for, and a `purpose`. Tier reads come
    before the request's `touch`. Spills and tier writes may come after its `request_finished`.
    If a subclass overrides a method without its `purpose`, it sees no tier traffic, and nothing
    is spilled.
    """

    def __init__(self, group: KVGroup, cache: CacheView) -> None:
        assert isinstance(cache, HostCache), "pass on the cache that `create_manager` was given"
        self.group = group
        self._cache = cache
        self._shape = cache.shapes[group.index]
        self._stored_state = HIT if group.kind is Kind.FULL else LOOSE

    def lookup(self, keys: Keys, context: ReqContext, *, purpose: Purpose = _DEVICE) -> bytes:
        """A byte for each block: 0 miss, 1 pending, 2 hit. Blocks past the last byte miss.

        Changes nothing, and holds until the next store.
        """
        index = self._cache.index
        run, known = index.root.follow(keys, len(keys))
        return index.answers(run, self.group.index)[: known * self._shape.chunk_blocks]

    def admit(self, keys: Keys, context: ReqContext, *, purpose: Purpose = _DEVICE) -> int:
        """How many of the request's first chunks may enter RAM. It may exceed `len(keys)`.

        This is the reuse filter. It is asked more than once, and must change nothing. The group
        that admits least decides for all.
        """
        cache = self._cache
        if cache.store_threshold > 1 and purpose is _DEVICE:  # What a tier has was seen before.
            return cache.seen_by(cache.store_threshold, keys, context)
        return cache.capacity_chunks

    def touch(self, keys: Keys, context: ReqContext) -> Sighting:
        """The request got its device blocks. Count the use, and protect its prefix."""
        return self._cache.sight(keys, context, self.admit(keys, context))

    def prepare_load(
        self, keys: Keys, blocks: range, context: ReqContext, *, purpose: Purpose = _DEVICE
    ) -> Slots | None:
        """Hold `blocks` for reading, or return None unless all are hits."""
        lease = self._lease(keys, blocks, context, purpose)
        if not self._cache.is_current(lease):
            return None
        frames = no_frames()
        for _, shelf, start, stop in reversed([*lease.shelves(self.group.index, blocks)]):
            states = shelf.states[start:stop]
            if MISS in states or PENDING in states:
                return None
            frames += shelf.frames_of(start, stop)
        if len(frames) != len(blocks) * self._shape.block_frames:
            return None
        self._cache.pool.hold(frames)
        lease.holders += 1
        return Slots(self.group.index, blocks, frames, lease)

    def complete_load(
        self, slots: Slots, context: ReqContext, *, success: bool = True, purpose: Purpose = _DEVICE
    ) -> None:
        """Blocks that failed to load are dropped, so that no request tries them again."""
        cache = self._cache
        if not success and cache.is_current(slots._lease):
            for run, _, start, stop in slots._lease.shelves(slots.group, slots.blocks):
                for state in (HIT, LOOSE):
                    cache.index.remove(run, slots.group, state, start, stop)
        cache.pool.release(slots.frames)
        cache.release(slots._lease)

    def prepare_store(
        self,
        keys: Keys,
        blocks: range,
        context: ReqContext,
        *,
        lasting: bool = True,
        purpose: Purpose = _DEVICE,
    ) -> list[Slots]:
        """Reserve room for those of `blocks` that RAM lacks, as far as they are admitted.

        For a window or state, `blocks` end at a resume point. One that is not `lasting` follows
        a growing answer: it is dropped when a later one has taken its place.
        """
        cache = self._cache
        lease = self._lease(keys, blocks, context, purpose)
        sighting = lease.sighting
        chunk_blocks = self._shape.chunk_blocks
        end = -(-blocks.stop // chunk_blocks)
        if sighting is None or end > sighting.admitted or not cache.is_current(lease):
            return []
        if self.group.kind is not Kind.FULL:
            self._note_resume_point(lease, blocks, end, lasting)
        cache.index.make_resident(lease.tip, end, lease.account)
        reserved = []
        for missing in self._missing(lease, blocks):
            if slots := self._reserve(lease, missing):
                reserved.append(slots)
            if slots is None or slots.blocks != missing:
                # Nothing after a hole could be resumed.
                lease.sighting = sighting._replace(admitted=missing.start // chunk_blocks)
                break
        return reserved

    def complete_store(
        self, slots: Slots, context: ReqContext, *, written: int, purpose: Purpose = _DEVICE
    ) -> None:
        """Publish the first `written` blocks, and give back the room of the others."""
        cache, lease = self._cache, slots._lease
        cache.filling.remove(slots)
        if not cache.is_current(lease):
            cache.pool.free(slots.frames)
            return
        size, first = self._shape.block_frames, slots.blocks.start
        for run, shelf, start, stop in lease.shelves(slots.group, slots.blocks[:written]):
            offset = run.start * self._shape.chunk_blocks - first
            frames = slots.frames[(start + offset) * size : (stop + offset) * size]
            shelf.put_frames(start, stop, frames)
            shelf.mark(self._stored_state, start, stop)
        if written:
            lease.stored_end = max(lease.stored_end, (first + written) // self._shape.chunk_blocks)
        if written < len(slots.blocks):
            for _, shelf, start, stop in lease.shelves(slots.group, slots.blocks[written:]):
                shelf.mark(MISS, start, stop)
            cache.pool.free(slots.frames[written * size :])
            if lease.sighting and self.group.kind is Kind.FULL:
                lease.sighting = lease.sighting._replace(admitted=0)
        cache.release(lease)

    def request_preempted(self, context: ReqContext) -> None:
        """The request lost its device blocks. `touch` follows if it resumes."""
        self._cache.pause(context)

    def request_finished(self, context: ReqContext) -> None:
        """Called exactly once for each request, aborted ones too."""
        self._cache.finish(context)

    def reset(self) -> None:
        """The shared cache was emptied. Forget whatever else this manager knows of it."""

    def shutdown(self) -> None:
        """The engine is stopping."""

    def _lease(self, keys: Keys, blocks: range, context: ReqContext, purpose: Purpose) -> Lease:
        return self._cache.lease(
            keys, -(-blocks.stop // self._shape.chunk_blocks), context, purpose
        )

    def _missing(self, lease: Lease, blocks: range) -> list[range]:
        """The stretches of `blocks` that RAM lacks, in order."""
        missing: list[range] = []
        for run, shelf, start, stop in reversed([*lease.shelves(self.group.index, blocks)]):
            base = run.start * self._shape.chunk_blocks
            for first, end in shelf.spans(MISS, start, stop):
                if missing and missing[-1].stop == base + first:
                    missing[-1] = range(missing[-1].start, base + end)
                else:
                    missing.append(range(base + first, base + end))
        return missing

    def _reserve(self, lease: Lease, blocks: range) -> Slots | None:
        cache, size = self._cache, self._shape.block_frames
        if cache.pool.free_count < len(blocks) * size:
            cache.tails.give_way(len(blocks) * size, keep=cache.tails.share)
            if lease.may_evict:
                self._make_room(lease, blocks)
            if not cache.index.victims.offered:
                cache.tails.give_way(len(blocks) * size, keep=0)
            blocks = blocks[: cache.pool.free_count // size]
            if not blocks:
                return None
        for _, shelf, start, stop in lease.shelves(self.group.index, blocks):
            shelf.mark(PENDING, start, stop)
        slots = Slots(self.group.index, blocks, cache.pool.take(len(blocks) * size), lease)
        cache.filling.add(slots)
        lease.holders += 1
        return slots

    def _make_room(self, lease: Lease, blocks: range) -> None:
        """A request's runs differ in value: its prefix may get in although its tail does not."""
        cache, (per_chunk, size) = self._cache, self._shape
        if not (lease.declinable and cache.may_decline):
            cache.index.make_room(len(blocks) * size, lease.account, None)
            return
        # Attention KV that has been admitted would be useless without its window or state.
        if self.group.is_sparse and not all(group.is_sparse for group in cache.layout.groups):
            last = next(lease.shelves(self.group.index, blocks))[0]
            cache.index.make_room(len(blocks) * size, lease.account, last, is_judged=False)
            return
        run: Run | None = lease.tip
        while run is not None and run.end * per_chunk > blocks.start:
            frames = (min(run.end * per_chunk, blocks.stop) - blocks.start) * size
            if frames <= cache.pool.free_count:
                break
            cache.index.make_room(frames, lease.account, cache.appraise(run))
            run = run.parent

    def _note_resume_point(self, lease: Lease, blocks: range, point: int, lasting: bool) -> None:
        if lasting:
            lease.resume_points.add(point)
            return
        group = self.group
        previous = lease.passing_windows.get(group.index)
        lease.passing_windows[group.index] = group.needed_blocks(blocks.stop * group.block_tokens)
        if previous is None or lease.tip.users > 1:
            return
        # The previous window stays, in case this one is never written.
        floor = max(lease.resume_points, default=0) * self._shape.chunk_blocks
        outdated = range(max(floor, lease.tip.start * self._shape.chunk_blocks), previous.start)
        for run, _, start, stop in lease.shelves(group.index, outdated):
            self._cache.index.remove(run, group.index, LOOSE, start, stop)
