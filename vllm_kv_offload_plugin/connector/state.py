"""What the parts of the scheduler half share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..cache.host_cache import HostCache, Slots
from ..cache.keys import Keys
from ..cache.manager import OffloadingManager
from ..config import Settings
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
    quarantined_frames: int = 0

    def keys(self, tracked: Tracked) -> Keys:
        return tracked.current_keys(self.model.layout.chunk_tokens // self.model.hash_tokens)

    def quarantine(self, all_slots: Iterable[Slots]) -> None:
        for slots in all_slots:
            self.cache.pool.hold(slots.frames)
            self.quarantined_frames += len(slots.frames)

    def end_quarantine(self, all_slots: Iterable[Slots]) -> None:
        for slots in all_slots:
            self.cache.pool.release(slots.frames)
            self.quarantined_frames -= len(slots.frames)
