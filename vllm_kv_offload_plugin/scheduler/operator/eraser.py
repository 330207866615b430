"""Removes a tenant's or a salt's KV from this engine, and stops its writes to the tiers."""

from collections.abc import Callable, Mapping
from typing import Any

from ...cache.authors import names_of
from ...cache.ram import Ram
from ...commands import Erase
from ..moving.movers import Movers
from ..requests import Tracked
from .device_authors import DeviceAuthors


class Eraser:
    def __init__(
        self,
        ram: Ram,
        device: DeviceAuthors,
        movers: Movers,
        requests: Mapping[str, Tracked],
        requeue: Callable[[Tracked], None],
    ) -> None:
        self._ram, self._device, self._movers = ram, device, movers
        self._requests, self._requeue = requests, requeue
        self._erasures = ram.slots.erasures
        self._finished: list[bytes] = []

    def erase(self, command: Erase) -> dict[str, Any]:
        """The sender repeats it until no write is in flight, and only then deletes in the tiers."""
        ram, name, backups = self._ram, command.name, self._movers.backups
        chunks = self._erasures.erase(name, until=ram.now + command.bar_s)
        ram.hints.release_authored(name)
        self._movers.transfers.cancel_writes(self._erasures.covers)
        blocks = self._device.erase(name)
        for tracked in self._requests.values():
            if name in names_of(tracked.context.author):
                blocks += self._device.evict(tracked.request.block_hashes)
                if tracked.max_load_tokens or tracked.max_offload_tokens:
                    self.arrived(tracked)
                    self._requeue(tracked)
        return {
            "ram_tokens": chunks * ram.layout.chunk_tokens,
            "device_blocks": blocks,
            "writes_in_flight": backups.writes_in_flight(name) if backups else 0,
        }

    def arrived(self, tracked: Tracked) -> None:
        if self._erasures.covers(tracked.context):
            tracked.max_load_tokens = tracked.max_offload_tokens = 0

    def finished(self, tracked: Tracked) -> None:
        context, hashes = tracked.context, tracked.request.block_hashes
        if self._erasures.covers(context):
            self._device.evict(hashes)
            self._finished += hashes
        elif context.author:
            self._device.note(hashes, context.author)

    def end_step(self) -> None:
        """vLLM may cache a last state when it frees a request, which is after it has told us."""
        if self._finished:
            self._device.evict(self._finished)
            self._finished = []
