"""One KV group's view of the RAM cache."""

from .context import Purpose, ReqContext
from .frames import no_frames
from .groups import KVGroup
from .host_cache import HostCache, Lease, Sighting, Slots, Use
from .keys import Keys
from .prefixes.tree import HIT, LOOSE, MISS, PENDING, Run
from .view import CacheView

_DEVICE = Purpose.DEVICE


class OffloadingManager:
    """Decides for one group. It moves no bytes, and is called on the scheduler's thread only.

    `keys` are a request's chunk keys from its start, and `blocks` count this group's blocks from
    there. Every `Slots` that a `prepare_*` call returns is passed to its `complete_*` call once,
    which may be after `request_finished` or `reset`. Until then it is never evicted.

    Every call has the `context` of the request that it is for, and a `purpose`. Tier reads come
    before the request's `touch`. Spills and tier writes may come after its `request_finished`.
    """

    def __init__(self, group: KVGroup, cache: CacheView) -> None:
        assert isinstance(cache, HostCache), "pass on the cache that `create_manager` was given"
        self.group = group
        self._cache = cache
        self._units = cache.units[group.index]
        self._stored_state = LOOSE if group.is_sparse else HIT

    def lookup(self, keys: Keys, context: ReqContext, *, purpose: Purpose = _DEVICE) -> bytes:
        """A byte for each block: 0 miss, 1 pending, 2 hit. Blocks past the last byte miss.

        Changes nothing, and holds until the next store.
        """
        index = self._cache.index
        run, known = index.find(keys)
        return index.answers(run, self.group.index)[: known * self._units.chunk_blocks]

    def admit(self, keys: Keys, context: ReqContext, *, purpose: Purpose = _DEVICE) -> int:
        """How many of the request's first chunks may be kept. It may exceed `len(keys)`.

        This is the reuse filter, for RAM and the tiers alike. `capacity_chunks` or more sets no
        limit. It is asked more than once, and must change nothing. The group that admits least
        decides for all.
        """
        cache = self._cache
        # What a tier has was seen before.
        if cache.store_threshold > 1 and purpose is _DEVICE and not context.is_pinned:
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
        for _, held, start, stop in lease.resident(self.group.index, blocks):
            states = held.states[start:stop]
            if MISS in states or PENDING in states:
                return None
            frames += held.frames_of(start, stop)
        if len(frames) != len(blocks) * self._units.block_frames:
            return None
        self._cache.pool.hold(frames)
        lease.holders += 1
        return Slots(self.group.index, blocks, frames, Use.READ, context, purpose, lease)

    def complete_load(
        self, slots: Slots, context: ReqContext, *, success: bool = True, purpose: Purpose = _DEVICE
    ) -> None:
        """Blocks that failed to load are dropped, so that no request tries them again."""
        cache, lease = self._cache, slots._lease
        assert lease is not None
        if not success and cache.is_current(lease):
            for run, _, start, stop in lease.resident(slots.group, slots.blocks):
                for state in (HIT, LOOSE):
                    cache.index.remove(run, slots.group, state, start, stop)
        cache.pool.release(slots.frames)
        cache.release(lease)

    def prepare_store(
        self,
        keys: Keys,
        blocks: range,
        context: ReqContext,
        *,
        lasting: bool = True,
        purpose: Purpose = _DEVICE,
    ) -> list[Slots]:
        """Reserve frames for those of `blocks` that RAM lacks, as far as they are admitted.

        For a window or state, `blocks` end at a resume point. One that is not `lasting` follows
        a growing answer: it is dropped when a later one has taken its place.
        """
        cache = self._cache
        lease = self._lease(keys, blocks, context, purpose)
        sighting = lease.sighting
        chunk_blocks = self._units.chunk_blocks
        end = -(-blocks.stop // chunk_blocks)
        if sighting is None or end > sighting.admitted or not cache.is_current(lease):
            return []
        if self.group.is_sparse:
            self._note_resume_point(lease, blocks, end, lasting)
        cache.index.make_resident(lease.tip, end, lease.account)
        reserved = []
        for missing in self._missing(lease, blocks):
            if slots := self._reserve(lease, missing, context):
                reserved.append(slots)
            if slots is None or slots.blocks != missing:
                # Nothing after a hole could be resumed, unless a spill fills it.
                if not lease.leaves_to_device:
                    lease.sighting = sighting._replace(admitted=missing.start // chunk_blocks)
                break
        return reserved

    def complete_store(
        self, slots: Slots, context: ReqContext, *, written: int, purpose: Purpose = _DEVICE
    ) -> None:
        """Publish the first `written` blocks, and free the frames of the others."""
        cache, lease = self._cache, slots._lease
        assert lease is not None
        cache.outside.remove(slots)
        if not cache.is_current(lease):
            cache.pool.free(slots.frames)
            return
        size, first = self._units.block_frames, slots.blocks.start
        for run, held, start, stop in lease.resident(slots.group, slots.blocks[:written]):
            offset = run.start * self._units.chunk_blocks - first
            frames = slots.frames[(start + offset) * size : (stop + offset) * size]
            held.put_frames(start, stop, frames)
            held.mark(self._stored_state, start, stop)
        if written:
            lease.stored_end = max(lease.stored_end, (first + written) // self._units.chunk_blocks)
        if written < len(slots.blocks):
            for _, held, start, stop in lease.resident(slots.group, slots.blocks[written:]):
                held.mark(MISS, start, stop)
            cache.pool.free(slots.frames[written * size :])
            if lease.sighting and not self.group.is_sparse:
                lease.sighting = lease.sighting._replace(admitted=0)
        cache.release(lease)

    def take_slots(self, blocks: range, context: ReqContext, *, purpose: Purpose) -> Slots | None:
        """Frames outside the tree, or None if there are none for now. The cache takes them back.

        They are for a tail, or else in transit: they carry KV that RAM does not keep between the
        device and a tier. Only what `admit` allows is ever offered.
        """
        cache, count = self._cache, len(blocks) * self._units.block_frames
        pool, account = cache.pool, cache.index.accounts.of(context.tenant)
        if purpose is Purpose.TAIL:
            use, frames = Use.TAIL, pool.take(count) if pool.free_count >= count else None
            cache.tails.frames += len(frames or ())
        else:
            if pool.free_count < 0:
                cache.index.evict(0, account, None)
            use, frames = Use.TRANSIT, pool.take_for_transit(count)
        if frames is None:
            return None
        slots = Slots(self.group.index, blocks, frames, use, context, purpose, None)
        cache.outside.add(slots)
        return slots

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
            keys, -(-blocks.stop // self._units.chunk_blocks), context, purpose
        )

    def _missing(self, lease: Lease, blocks: range) -> list[range]:
        """The stretches of `blocks` that RAM lacks, in order."""
        missing: list[range] = []
        for run, held, start, stop in lease.resident(self.group.index, blocks):
            base = run.start * self._units.chunk_blocks
            for first, end in held.spans(MISS, start, stop):
                if missing and missing[-1].stop == base + first:
                    missing[-1] = range(missing[-1].start, base + end)
                else:
                    missing.append(range(base + first, base + end))
        return missing

    def _reserve(self, lease: Lease, blocks: range, context: ReqContext) -> Slots | None:
        cache, size = self._cache, self._units.block_frames
        if cache.pool.free_count < len(blocks) * size:
            cache.tails.give_way(len(blocks) * size, keep=cache.tails.share)
            if self.group.is_sparse or not lease.leaves_to_device:
                self._evict(lease, blocks, context)
            if not cache.index.victims.offered:
                cache.tails.give_way(len(blocks) * size, keep=0)
            blocks = blocks[: max(cache.pool.free_count, 0) // size]
            if not blocks:
                return None
        for _, held, start, stop in lease.resident(self.group.index, blocks):
            held.mark(PENDING, start, stop)
        frames = cache.pool.take(len(blocks) * size)
        slots = Slots(self.group.index, blocks, frames, Use.FILL, context, lease.purpose, lease)
        cache.outside.add(slots)
        lease.holders += 1
        return slots

    def _evict(self, lease: Lease, blocks: range, context: ReqContext) -> None:
        """A request's runs differ in value: its prefix may get in although its tail does not."""
        cache, (per_chunk, size) = self._cache, self._units
        if lease.purpose is Purpose.TIER_READ or context.is_pinned:  # It is known to be needed.
            cache.index.evict(len(blocks) * size, lease.account, None)
            return
        # Attention KV that has been admitted would be useless without its window or state.
        if self.group.is_sparse and not all(group.is_sparse for group in cache.layout.groups):
            last = lease.resident(self.group.index, blocks)[-1][0]
            is_judged = lease.leaves_to_device
            newcomer = cache.appraise(last) if is_judged else last
            cache.index.evict(len(blocks) * size, lease.account, newcomer, is_judged)
            return
        run: Run | None = lease.tip
        while run is not None and run.end * per_chunk > blocks.start:
            frames = (min(run.end * per_chunk, blocks.stop) - blocks.start) * size
            if frames <= cache.pool.free_count:
                break
            cache.index.evict(frames, lease.account, cache.appraise(run))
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
        floor = max(lease.resume_points, default=0) * self._units.chunk_blocks
        outdated = range(max(floor, lease.tip.start * self._units.chunk_blocks), previous.start)
        for run, _, start, stop in lease.resident(group.index, outdated):
            self._cache.index.remove(run, group.index, LOOSE, start, stop)
