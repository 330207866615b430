"""Builds RAM, and describes the tiers, from the settings and the workers' handshake."""

from collections.abc import Sequence
from inspect import Parameter, signature

from .. import storage
from ..cache.budget import PoolPlan
from ..cache.host_cache import HostCache
from ..cache.manager import OffloadingManager
from ..cache.ram import Ram
from ..config import ConfigError
from ..observe.events import Announcer, Events
from ..spec import OffloadingSpec, find_policy
from ..storage.format.grid import pack_chunks, span_chunks
from ..storage.tier import Tier
from ..tiering.link import TierTraits
from ..tiering.transit import transit_frames
from ..vllm.model import Model

_TRAFFIC_METHODS = ("lookup", "prepare_load", "complete_load", "prepare_store", "complete_store")


def traits_of(tiers: Sequence[Tier], model: Model, chunk_bytes: int) -> list[TierTraits]:
    return [
        TierTraits(
            position,
            storage.label(position, tier),
            tier.settings.reads,
            tier.settings.writes,
            tier.settings.locality,
            span_chunks(model.layout, tier),
            pack_chunks(model.layout, tier, chunk_bytes),
            tier.settings.max_write_bytes_per_day,
            tier.record_tokens > 0,
            tier.settings.enable_kv_events,
        )
        for position, tier in enumerate(tiers)
    ]


def open_ram(
    spec: OffloadingSpec,
    plan: PoolPlan,
    tiers: Sequence[TierTraits],
    events: Events | None,
    device_blocks: int,
    device_chunks: int,
) -> Ram:
    settings, frame_bytes = spec.settings, sum(plan.frame_bytes)
    announcer = events and Announcer(events, "CPU")
    in_transit = transit_frames(
        spec.layout, plan.block_frames, plan.frame_count, device_blocks, tiers
    )
    cache = HostCache(
        spec.layout,
        plan.block_frames,
        plan.frame_count,
        find_policy(settings.eviction_policy, settings.cache_policy_module_path),
        transit_frames=in_transit,
        store_threshold=settings.store_threshold,
        history_chunks=settings.max_tracker_size,
        quotas={name: size // frame_bytes for name, size in settings.tenant_quotas.items()},
        on_removal=announcer.removed if announcer else None,
    )
    ram = Ram(
        cache,
        spec.create_manager,
        retained_share=settings.max_retained_share,
        on_stored=announcer.stored_blocks if announcer else None,
        device_chunks=device_chunks if settings.spill else 0,
        frame_bytes=plan.frame_bytes,
    )
    for manager in ram.managers:
        _check_signatures(manager)
    return ram


def _check_signatures(manager: OffloadingManager) -> None:
    """At the start, and not with the first request."""
    for name in _TRAFFIC_METHODS:
        parameters = signature(getattr(manager, name)).parameters.values()
        if not any(p.name == "purpose" or p.kind is Parameter.VAR_KEYWORD for p in parameters):
            raise ConfigError(
                f"{type(manager).__name__}.{name} must take the keyword argument `purpose`, and "
                "pass it on to OffloadingManager's own method."
            )
