"""Reads prefixes from the tiers that no request has asked for yet."""

from collections import deque

from ..cache.context import Purpose, ReqContext
from ..cache.keys import Keys
from ..cache.lookup import Answer
from ..cache.ram import Ram
from ..observe.breakdown import Breakdown
from ..observe.events import Origin
from .prefetch import Prefetches
from .request import Owner
from .returns import Expected


class Preloads:
    """One at a time, so that a request's own reads never queue behind many."""

    def __init__(self, ram: Ram, prefetches: Prefetches) -> None:
        self._ram, self._prefetches = ram, prefetches
        self._waiting: deque[Owner] = deque()
        self._current: Owner | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._current or self._waiting)

    def add(self, keys: Keys, context: ReqContext) -> None:
        """A pin goes first, and may evict. Any other takes only frames that are free."""
        origin = Origin(keys, hashes=None, tokens=(), lora_id=None, lora_name=None)
        owner = Owner(context, keys, origin, Breakdown())
        (self._waiting.appendleft if context.is_pinned else self._waiting.append)(owner)

    def plan_step(self) -> None:
        ram = self._ram
        if self._current and self._is_under_way(self._current):
            return
        self._current = owner = self._waiting.popleft() if self._waiting else None
        if owner and (
            owner.context.is_pinned
            or ram.slots.frames_to_lease(owner.keys, len(owner.keys)) <= ram.free_frames
        ):
            tokens = len(owner.keys) * ram.layout.chunk_tokens
            self._prefetches.add_early(iter([Expected(owner.context, owner, tokens)]))

    def _is_under_way(self, owner: Owner) -> bool:
        answers = self._ram.answers(owner.keys, owner.context, Purpose.TIER_READ)
        return owner.context in self._prefetches or any(Answer.PENDING in own for own in answers)

    def clear(self) -> None:
        self._waiting.clear()
        self._current = None
