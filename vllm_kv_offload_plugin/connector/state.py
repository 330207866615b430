"""What the parts of the scheduler half share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..cache.host_cache import HostCache, Slots
from ..cache.keys import Keys
from ..cache.manager import OffloadingManager
from ..config import Settings
from ..spec import OffloadingSpec, find_policy
from .events import Announcer, Events, Origin
from .jobs import Ledger
from .messages import Handshake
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
    frame_bytes: int
    """Over all ranks."""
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


def create_shared(spec: OffloadingSpec, model: Model, device: Any, handshake: Handshake) -> Shared:
    settings, plan = spec.settings, handshake.plan
    frame_bytes = sum(plan.frame_bytes)
    events = ram_announcer = None
    if model.event_specs:
        lookahead = device.block_pool.num_hash_lookahead_tokens
        events = Events(model, settings.self_describing_kv_events, lookahead)
        ram_announcer = Announcer(events, "CPU")
    cache = HostCache(
        model.layout,
        plan.block_frames,
        plan.frame_count,
        find_policy(settings.eviction_policy, settings.cache_policy_module_path),
        store_threshold=settings.store_threshold,
        history_chunks=settings.max_tracker_size,
        quotas={name: size // frame_bytes for name, size in settings.tenant_quotas.items()},
        on_removal=ram_announcer.removed if ram_announcer else None,
    )
    return Shared(
        settings,
        model,
        device,
        cache,
        [spec.create_manager(group, cache) for group in model.layout.groups],
        Pins(device.block_pool),
        Ledger(handshake.worker_count),
        Tally(),
        frame_bytes,
        events,
        ram_announcer,
    )
