"""Keeps the ends of prompts that stop inside a chunk, where vLLM can resume there.

A tail is a Mamba state, and the attention KV since the last chunk boundary. It saves less than a
chunk of computing and costs more than a chunk of RAM, so tails stay out of the tree and its policy.
"""

from dataclasses import dataclass

from .frames import FramePool, Frames

# What tails keep of a full RAM. They may use all the room that nothing else needs.
_SHARE = 1 / 16


@dataclass(eq=False, slots=True)
class Tail:
    key: bytes
    frames: Frames
    """Those of all groups, in their order."""


class Tails:
    def __init__(self, pool: FramePool) -> None:
        self._pool = pool
        self.share = int(pool.total * _SHARE)
        self.ready: dict[bytes, Tail] = {}
        """The least recently used first."""
        self.filling: set[Tail] = set()
        self._wanted: dict[bytes, Tail] = {}
        """Those of `filling` that no reset has outdated."""
        self.frames = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self.ready or key in self._wanted

    def give_way(self, frames: int, keep: int) -> None:
        """Drop the oldest until `frames` are free, or tails hold no more than `keep`."""
        while self.ready and self._pool.free_count < frames and self.frames > keep:
            self._free(self.ready.pop(next(iter(self.ready))))

    def _free(self, tail: Tail) -> None:
        self._pool.free(tail.frames)
        self.frames -= len(tail.frames)

    def prepare_store(self, key: bytes, frames: int) -> Tail:
        tail = self._wanted[key] = Tail(key, self._pool.take(frames))
        self.filling.add(tail)
        self.frames += frames
        return tail

    def complete_store(self, tail: Tail, success: bool) -> None:
        self.filling.remove(tail)
        is_wanted = self._wanted.get(tail.key) is tail
        if is_wanted:
            del self._wanted[tail.key]
        if is_wanted and success:
            self.ready[tail.key] = tail
        else:
            self._free(tail)

    def prepare_load(self, key: bytes) -> Tail | None:
        if tail := self.ready.pop(key, None):
            self.ready[key] = tail
            self._pool.hold(tail.frames)
        return tail

    def complete_load(self, tail: Tail, success: bool) -> None:
        if not success and self.ready.get(tail.key) is tail:
            self._free(self.ready.pop(tail.key))
        self._pool.release(tail.frames)

    def forget_all(self) -> None:
        """The caller frees the frames, but for those of `filling`."""
        self.ready.clear()
        self._wanted.clear()
        self.frames = sum(len(tail.frames) for tail in self.filling)
