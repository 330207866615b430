"""What every manager must do, whatever it admits."""

import random
from collections.abc import Sequence

import pytest

from ..cache.context import Purpose, ReqContext
from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.host_cache import HostCache, Slots
from ..cache.keys import Keys
from ..cache.lookup import Answer
from ..cache.manager import OffloadingManager
from ..cache.policies.lru import LruPolicy
from ..cache.ram import Ram
from ..cache.view import CacheView
from .policies import keys_of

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

    def _start(self, kinds: Sequence[Kind] = (Kind.FULL,)) -> Ram:
        layout = KVLayout(tuple(KVGroup(n, kind, 1, 3) for n, kind in enumerate(kinds)), 1)
        return Ram(HostCache(layout, [1] * len(kinds), _FRAMES, LruPolicy), self.create_manager)

    @staticmethod
    def _begin(ram: Ram, keys: Keys, context: ReqContext) -> list[Slots]:
        expected = ram.preview(keys, context).admitted
        end = min(ram.touch(keys, context).admitted, len(keys))
        assert end <= expected, "touch admits more than admit does"
        return [
            slots
            for manager in ram.managers
            for slots in manager.prepare_store(keys, manager.group.needed_blocks(end), context)
        ]

    @staticmethod
    def _land(
        ram: Ram, stores: list[Slots], context: ReqContext, purpose: Purpose = Purpose.DEVICE
    ) -> None:
        for slots in stores:
            ram.complete_store(slots, context, len(slots.blocks), None, purpose)

    def _answers(self, ram: Ram, keys: Keys) -> set[int]:
        return set(ram.managers[0].lookup(keys, self.context(len(keys))).ljust(len(keys), b"\0"))

    def test_blocks_hit_only_once_their_store_has_ended(self) -> None:
        ram, keys, context = self._start(), keys_of("prompt"), self.context(6)
        stores = self._begin(ram, keys, context)
        assert stores, "nothing was admitted: override `context`"
        assert Answer.HIT not in self._answers(ram, keys)
        ram.request_finished(context)
        self._land(ram, stores, context)
        assert self._answers(ram, keys) == {Answer.HIT}

    def test_failed_store_gives_its_room_back(self) -> None:
        ram, keys, context = self._start(), keys_of("prompt"), self.context(6)
        for slots in self._begin(ram, keys, context):
            ram.complete_store(slots, context, 0, None, Purpose.DEVICE)
        ram.request_finished(context)
        assert (self._answers(ram, keys), ram.usage().used_frames) == ({Answer.MISS}, 0)

    def test_store_from_before_a_reset_is_not_published(self) -> None:
        ram, keys, context = self._start(), keys_of("prompt"), self.context(6)
        stores = self._begin(ram, keys, context)
        ram.reset()
        self._land(ram, stores, context)
        ram.request_finished(context)
        assert (self._answers(ram, keys), ram.usage().used_frames) == ({Answer.MISS}, 0)

    def test_tier_reads_come_before_touch_and_writes_after_the_end(self) -> None:
        ram, keys, context = self._start(), keys_of("prompt"), self.context(6)
        end, manager = min(ram.admit_read(keys, context), 6), ram.tier_managers[0]
        ram.hold(keys, end, context, _READ)
        self._land(
            ram, manager.prepare_store(keys, range(end), context, purpose=_READ), context, _READ
        )
        self._land(ram, self._begin(ram, keys, context), context)
        ram.let_go(context, _READ)
        ram.request_finished(context)
        assert ram.tier_answers(keys, context, _WRITE) == [bytes([Answer.HIT]) * 6]
        if slots := manager.prepare_load(keys, range(6), context, purpose=_WRITE):
            manager.complete_load(slots, context, purpose=_WRITE)
        ram.let_go(context, _WRITE)
        assert ram.has_room_to_hold(_FRAMES), "something is still kept from eviction"

    @pytest.mark.parametrize("other", [Kind.FULL, Kind.SLIDING_WINDOW, Kind.MAMBA])
    def test_a_load_gets_the_frames_that_its_blocks_were_stored_in(self, other: Kind) -> None:
        ram, rng = self._start((Kind.FULL, other)), random.Random(0)
        contents: dict[int, tuple[int, bytes]] = {}
        loads = 0
        for _ in range(300):
            keys = keys_of(rng.choices("ab", k=rng.randint(1, 8)))
            context = self.context(len(keys))
            stores = self._begin(ram, keys, context)
            for slots in stores:
                written = ((slots.group, keys[block]) for block in slots.blocks)
                contents.update(zip(slots.frames, written, strict=True))
            for group, manager in enumerate(ram.managers):
                blocks = manager.group.needed_blocks(len(keys))
                if held := manager.prepare_load(keys, blocks, context):
                    assert [contents[f] for f in held.frames] == [(group, keys[b]) for b in blocks]
                    manager.complete_load(held, context)
                    loads += 1
            self._land(ram, stores, context)
            ram.request_finished(context)
        assert loads and ram.has_room_to_hold(_FRAMES)
