"""Keeps the operator's pins in RAM and in the tiers, and agrees on them with the other engines.

Each engine merges its list with each tier's now and then. For each name the latest change holds,
so a release is an entry too.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...cache.authors import names_of
from ...cache.context import ReqContext
from ...cache.keys import Keys
from ...cache.pins import Pin
from ...cache.ram import Ram
from ...errors import UsageError
from ...logs import ThrottledWarning
from ...observe.breakdown import Breakdown
from ...sizes import format_size
from ...storage.format.lists import Prefix
from ...tiering.link import TierLink
from ...tiering.lists import SharedList
from ...tiering.preloads import Preloads
from ...tiering.request import Owner
from ..moving.backups import Backups
from ..requests import Tracked

_RENEWAL_S = 60.0
_MOST_PINS, _MOST_RELEASES = 256, 1024

_warn = ThrottledWarning()


class Pinner:
    def __init__(
        self,
        ram: Ram,
        tiers: Sequence[TierLink],
        preloads: Preloads,
        backups: Backups | None,
        most_bytes: int,
    ) -> None:
        self._ram, self._preloads, self._backups = ram, preloads, backups
        self._most_bytes = most_bytes
        self._entries: dict[str, Prefix] = {}
        self._shared = SharedList("pins", tiers, self._merge)
        self._period_s = _RENEWAL_S if tiers and most_bytes else math.inf
        self.due_at = -math.inf if self._period_s < math.inf else math.inf

    def check_space(self, name: str, tokens: int) -> None:
        ram, pins = self._ram, self._ram.pins
        if not self._most_bytes:
            raise UsageError('The server has no room for pins. Set "max_pinned_bytes" for it.')
        if not (chunks := (tokens - 1) // ram.layout.chunk_tokens):
            raise UsageError(f"A prompt of {tokens} tokens is shorter than what can be cached.")
        if len(pins.held.keys() | {name}) > _MOST_PINS:
            raise UsageError(f"There are {_MOST_PINS} pins already. Release one.")
        size = (pins.frames_for(chunks) + pins.frames_of_all(but=name)) * ram.frame_bytes
        if size > self._most_bytes:
            raise UsageError(
                f"With it the pins would take {format_size(size)}, but max_pinned_bytes is "
                f"{format_size(self._most_bytes)}. Release a pin, or raise that."
            )

    def pin(self, name: str, tracked: Tracked, stored_chunks: int) -> None:
        """When its request has ended."""
        tokens, keys = tracked.request.num_prompt_tokens, tracked.current_keys()
        self.check_space(name, tokens)
        if not (chunks := min(stored_chunks, (tokens - 1) // self._ram.layout.chunk_tokens)):
            raise UsageError("The server has not stored that prompt. See its access_mode and log.")
        self._change(name, tracked.context.author, keys.width, bytes(keys.between(0, chunks)))

    def release(self, name: str) -> None:
        if not (name in self._entries and self._entries[name].keys):
            raise UsageError(f"There is no pin called {name!r}. `kv-offload pins` lists them.")
        self._change(name)

    def erase(self, author_name: bytes) -> int:
        names = [p.name for p in self._entries.values() if author_name in names_of(p.author)]
        for name in names:
            self._change(name)
        return len(names)

    def describe(self) -> dict[str, Any]:
        ram, size = self._ram, self._ram.layout.chunk_tokens
        return {
            "max_pinned_bytes": self._most_bytes,
            "pins": [
                {
                    "name": name,
                    "tokens": len(pin.keys) * size,
                    "bytes": ram.pins.frames_for(len(pin.keys)) * ram.frame_bytes,
                    "ram_tokens": ram.pins.chunks_in_ram(pin.keys) * size,
                    "fits": name in ram.pins.held,
                }
                for name, pin in self._wanted().items()
            ],
        }

    def _change(self, name: str, *content: Any) -> None:
        earlier = self._entries[name].changed_ns if name in self._entries else 0
        self._merge([Prefix(name, max(time.time_ns(), earlier + 1), *content)])
        if self.due_at < math.inf:
            self.due_at = -math.inf

    def _merge(self, news: list[Prefix]) -> None:
        ordered = sorted([*self._entries.values(), *news], key=lambda p: (p.changed_ns, p.keys))
        latest = sorted({p.name: p for p in ordered}.values(), key=lambda p: (p.changed_ns, p.name))
        pins, releases = [p for p in latest if p.keys], [p for p in latest if not p.keys]
        before, kept = self._entries, pins[:_MOST_PINS] + releases[-_MOST_RELEASES:]
        self._entries = {prefix.name: prefix for prefix in kept}
        if self._entries != before:
            self._shared.set(kept)
            self.hold()
            self._fetch_missing()

    def _wanted(self) -> dict[str, Pin]:
        return {
            name: Pin(
                Keys.from_packed(prefix.keys, prefix.key_bytes),
                ReqContext("pin", arrived_at=self._ram.now, author=prefix.author, is_pinned=True),
            )
            for name, prefix in self._entries.items()
            if prefix.keys
        }

    def hold(self) -> None:
        """After a reset too, which has ended all leases."""
        self._ram.pins.hold(wanted := self._wanted(), self._most_bytes / self._ram.frame_bytes)
        if len(wanted) > len(self._ram.pins.held):
            _warn("Some pins of other engines don't fit in this one's max_pinned_bytes.")

    def _fetch_missing(self) -> None:
        for pin in self._ram.pins.held.values():
            if self._ram.pins.chunks_in_ram(pin.keys) < len(pin.keys):
                self._preloads.add(pin.keys, replace(pin.context))

    def renew(self) -> None:
        """What was used last is evicted last, in every kind of tier."""
        self.due_at = self._ram.now + self._period_s
        self._shared.read(write_at_ns=time.time_ns())
        if not self._preloads.is_busy:
            self._fetch_missing()
        for pin in self._ram.pins.held.values():
            if self._backups and (chunks := self._ram.pins.chunks_in_ram(pin.keys)):
                self._backups.renew(Owner(pin.context, pin.keys, None, Breakdown()), chunks)
