"""Keeps the ends of prompts that stop inside a chunk, where vLLM can resume there.

A tail is a Mamba state, and the attention KV since the last chunk boundary. It saves less than a
chunk of computing and costs more than a chunk of RAM, so tails stay out of the tree and its policy.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from .context import ReqContext
from .frames import FramePool

if TYPE_CHECKING:
    from .host_cache import Slots

# What tails keep of a full RAM. They may use all the frames that nothing else needs.
_SHARE = 1 / 16

Tail: TypeAlias = "Sequence[Slots]"
"""One for each group."""


class Tails:
    def __init__(self, pool: FramePool, outside: "set[Slots]") -> None:
        self._pool, self._outside = pool, outside
        self.share = int(pool.total * _SHARE)
        self.ready: dict[bytes, Tail] = {}
        """The least recently used first."""
        self._coming: dict[bytes, Tail] = {}
        self.frames = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self.ready or key in self._coming

    def give_way(self, frames: int, keep: int) -> None:
        """Drop the oldest until `frames` are free, or tails hold no more than `keep`."""
        while self.ready and self._pool.free_count < frames and self.frames > keep:
            self.free(self.ready.pop(next(iter(self.ready))))

    def free(self, tail: Tail) -> None:
        for slots in tail:
            self._outside.remove(slots)
            self._pool.free(slots.frames)
            self.frames -= len(slots.frames)

    def expect(self, key: bytes, tail: Tail) -> None:
        self._coming[key] = tail

    def stored(self, key: bytes, tail: Tail, success: bool) -> None:
        is_wanted = self._coming.get(key) is tail  # Not after a reset.
        if is_wanted:
            del self._coming[key]
        if is_wanted and success:
            self.ready[key] = tail
        else:
            self.free(tail)

    def borrow(self, key: bytes) -> "Tail | None":
        """For a load. Its frames are held until it is `returned`."""
        if tail := self.ready.pop(key, None):
            self.ready[key] = tail
            for slots in tail:
                self._pool.hold(slots.frames)
        return tail

    def returned(self, key: bytes, tail: Tail, success: bool) -> None:
        if not success and self.ready.get(key) is tail:
            self.free(self.ready.pop(key))
        for slots in tail:
            self._pool.release(slots.frames)

    def drop(self, is_unwanted: Callable[[ReqContext], bool] = lambda context: True) -> None:
        for key in [key for key, tail in self.ready.items() if is_unwanted(tail[0]._context)]:
            self.free(self.ready.pop(key))
        self._coming = {k: t for k, t in self._coming.items() if not is_unwanted(t[0]._context)}
