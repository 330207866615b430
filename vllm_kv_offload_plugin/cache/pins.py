"""Keeps the operator's prefixes from eviction, within a budget."""

from collections.abc import Mapping
from typing import NamedTuple

from .context import ReqContext
from .host_cache import HostCache
from .keys import Keys
from .lookup import longest_ready


class Pin(NamedTuple):
    keys: Keys
    context: ReqContext


class Pins:
    """A pin is a lease. It holds whatever RAM has of its prefix, now or later."""

    def __init__(self, cache: HostCache) -> None:
        self._cache = cache
        self.held: dict[str, Pin] = {}

    def frames_for(self, chunks: int) -> int:
        """A prefix that several pins share counts for each of them."""
        return self._cache.frames_to_resume(chunks)

    def frames_of_all(self, but: str | None = None) -> int:
        return sum(self.frames_for(len(p.keys)) for name, p in self.held.items() if name != but)

    def hold(self, wanted: Mapping[str, Pin], most_frames: float) -> None:
        """In place of the present ones, and in their order as far as they fit."""
        before, self.held = self.held, {}
        for name, pin in wanted.items():
            if (frames := self.frames_for(len(pin.keys))) <= most_frames:
                most_frames -= frames
                self.held[name] = pin
                self._cache.lease(pin.keys, len(pin.keys), pin.context)
        for pin in before.values():
            self._cache.pause(pin.context)

    def chunks_in_ram(self, keys: Keys) -> int:
        index, layout = self._cache.index, self._cache.layout
        tip, known = index.find(keys)
        tokens = longest_ready(layout, index.all_answers(tip), 0, known * layout.chunk_tokens)
        return tokens // layout.chunk_tokens
