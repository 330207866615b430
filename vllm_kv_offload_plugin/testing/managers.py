"""What every manager must do, whatever it admits."""

import random
from collections.abc import Sequence

import pytest

from ..cache.context import Purpose, ReqContext
from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.host_cache import HostCache
from ..cache.keys import Keys
from ..cache.lookup import Answer
from ..cache.manager import OffloadingManager
from ..cache.policies.lru import LruPolicy
from ..cache.view import CacheView
from .policies import keys_of
from .replay import Replay

_FRAMES = 40
_READ, _WRITE = Purpose.TIER_READ, Purpose.TIER_WRITE


class ManagerContract:
    """Subclass it, and set `manager_class`.

    Override `create_manager` if yours takes more arguments, and `context` if it admits only some
    requests. A chunk is one token here.
    """

    manager_class: type[OffloadingManager]

    def create_manager(self, group: KVGroup, cache: CacheView) -> OffloadingManager:
        return self.manager_class(group, cache)

    def context(self, prompt_tokens: int) -> ReqContext:
        """Of a request that the manager admits."""
        return ReqContext("request", prompt_tokens=prompt_tokens)

    def _start(self, kinds: Sequence[Kind] = (Kind.FULL,)) -> Replay:
        layout = KVLayout(tuple(KVGroup(n, kind, 1, 3) for n, kind in enumerate(kinds)), 1)
        cache = HostCache(layout, [1] * len(kinds), _FRAMES + 4, LruPolicy, transit_frames=4)
        return Replay(cache, self.create_manager)

    def _answers(self, replay: Replay, keys: Keys) -> set[int]:
        return set(replay.ram.answers(keys, self.context(len(keys)))[0].ljust(len(keys), b"\0"))

    def test_blocks_hit_only_once_their_store_has_ended(self) -> None:
        replay, keys, context = self._start(), keys_of("prompt"), self.context(6)
        stores = replay.start(keys, context)
        assert stores, "nothing was admitted: override `context`"
        assert Answer.HIT not in self._answers(replay, keys)
        replay.finish(context)
        replay.complete(stores)
        assert self._answers(replay, keys) == {Answer.HIT}

    def test_touch_admits_no_more_than_admit_does(self) -> None:
        ram, keys, context = self._start().ram, keys_of("prompt"), self.context(6)
        assert ram.admitted(keys, context) >= min(ram.touch(keys, context).admitted, len(keys))

    def test_failed_store_gives_its_frames_back(self) -> None:
        replay, keys, context = self._start(), keys_of("prompt"), self.context(6)
        for slots in replay.start(keys, context):
            replay.ram.slots.settle(slots, 0)
        replay.finish(context)
        assert self._answers(replay, keys) == {Answer.MISS}
        assert not replay.ram.take_usage().used_frames

    def test_store_from_before_a_reset_is_not_published(self) -> None:
        replay, keys, context = self._start(), keys_of("prompt"), self.context(6)
        stores = replay.start(keys, context)
        replay.ram.reset()
        replay.complete(stores)
        replay.finish(context)
        assert self._answers(replay, keys) == {Answer.MISS}
        assert not replay.ram.take_usage().used_frames

    def test_tier_reads_come_before_touch_and_writes_after_the_end(self) -> None:
        replay, keys, context = self._start(), keys_of("prompt"), self.context(6)
        allocator, end = replay.ram.slots, int(min(replay.ram.admitted(keys, context, _READ), 6))
        allocator.lease(keys, end, context, _READ)
        replay.complete(allocator.to_fill(keys, 0, range(end), context, _READ))
        replay.complete(replay.start(keys, context))
        allocator.end_lease(context, _READ)
        replay.finish(context)
        assert replay.ram.answers(keys, context, _WRITE) == [bytes([Answer.HIT]) * 6]
        cached = allocator.to_read(keys, 0, range(6), context, _WRITE)
        in_transit = allocator.in_transit(0, range(6, 8), context, _WRITE)
        replay.complete([slots for slots in (cached, in_transit) if slots])
        assert allocator.can_lease(_FRAMES), "something is still kept from eviction"

    @pytest.mark.parametrize("other", [Kind.FULL, Kind.SLIDING_WINDOW, Kind.MAMBA])
    def test_a_load_gets_the_frames_that_its_blocks_were_stored_in(self, other: Kind) -> None:
        replay, rng = self._start((Kind.FULL, other)), random.Random(0)
        allocator, loads = replay.ram.slots, 0
        contents: dict[int, tuple[int, bytes]] = {}
        for _ in range(300):
            keys = keys_of(rng.choices("ab", k=rng.randint(1, 8)))
            context = self.context(len(keys))
            stores = replay.start(keys, context)
            for slots in stores:
                written = ((slots.group, keys[block]) for block in slots.blocks)
                contents.update(zip(slots.frames, written, strict=True))
            for number, group in enumerate(replay.ram.layout.groups):
                blocks = group.needed_blocks(len(keys))
                if held := allocator.to_read(keys, number, blocks, context, Purpose.DEVICE):
                    assert [contents[f] for f in held.frames] == [(number, keys[b]) for b in blocks]
                    replay.complete([held])
                    loads += 1
            replay.complete(stores)
            replay.finish(context)
        assert loads and allocator.can_lease(_FRAMES)
