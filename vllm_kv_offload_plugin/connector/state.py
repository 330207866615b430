"""What the parts of the scheduler half share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..cache.host_cache import HostCache, Slots
from ..cache.keys import Keys
from ..cache.manager import OffloadingManager
from ..config import Settings
from .events import Announcer, Events, Origin
from .jobs import Ledger
from .metrics import Tally
from .model import Model
from .pins import Pins
from .requests import Tracked


@dataclass(eq=False)
class Shared:
    settings: Settings
    model: Model
    device: Any
    """vLLM's `KVCacheManager`."""
    cache: HostCache
    managers: Sequence[OffloadingManager]
    pins: Pins
    ledger: Ledger
    tally: Tally
    events: Events | None
    ram_announcer: Announcer | None
    quarantined_frames: int = 0
    stored_frames: int = 0

    def keys(self, tracked: Tracked) -> Keys:
        return tracked.current_keys(self.model.layout.chunk_tokens // self.model.hash_tokens)

    def origin(self, tracked: Tracked) -> Origin | None:
        return Origin.of(tracked) if self.events else None

    def note_stored(self, origin: Origin | None, slots: Slots, written: int) -> None:
        """Precedes `complete_store`, which may remove the blocks again."""
        self.stored_frames += written * self.cache.shapes[slots.group].block_frames
        if origin and self.ram_announcer and self.cache.is_current(slots.lease):
            chunks = self.ram_announcer.chunks_ended_by(slots.group, slots.blocks[:written])
            self.ram_announcer.stored(origin, slots.group, chunks)

    def quarantine(self, all_slots: Iterable[Slots]) -> None:
        for slots in all_slots:
            self.cache.pool.hold(slots.frames)
            self.quarantined_frames += len(slots.frames)

    def end_quarantine(self, all_slots: Iterable[Slots]) -> None:
        for slots in all_slots:
            self.cache.pool.release(slots.frames)
            self.quarantined_frames -= len(slots.frames)
