"""Builds RAM and the tiers' planners from the settings and the workers' handshake."""

from collections.abc import Sequence
from inspect import Parameter, signature

from .. import storage
from ..cache.budget import PoolPlan
from ..cache.forecast.costs import Rate
from ..cache.host_cache import HostCache
from ..cache.manager import OffloadingManager
from ..cache.ram import Ram
from ..config import ConfigError, Settings
from ..jobs import JobTable
from ..observe.events import Announcer, Events
from ..spec import OffloadingSpec, find_policy
from ..storage.format.grid import pack_chunks, span_chunks
from ..storage.tier import Tier
from ..tiering.link import TierLink, TierTraits
from ..tiering.prefetch import Patience, Prefetches
from ..tiering.preloads import Preloads
from ..tiering.tasks import TierOrder
from ..tiering.transit import transit_frames
from ..tiering.writes import Writer
from ..vllm.model import Model
from .moving.movers import Movers
from .moving.transfers import Transfers
from .observer import Observer
from .operator.dispatch import Operator
from .operator.eraser import Eraser
from .operator.pinner import Pinner
from .operator.warm_start import WarmStart
from .queue.tiers import Tiers

# Of lookup_timeout_s, for a prefill engine's writes. The rest is for reading what has come.
_AWAITED_SHARE = 0.5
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


def link_tiers(
    all_traits: Sequence[TierTraits],
    settings: Settings,
    plan: PoolPlan,
    ram: Ram,
    jobs: JobTable,
    transfers: Transfers,
    observer: Observer,
    prefill_rate: Rate,
) -> tuple[Tiers, list[Writer]]:
    outbox: list[TierOrder] = []
    links = [TierLink(traits, jobs, observer.tally, outbox) for traits in all_traits]
    events = observer.events.source
    writers = [Writer(link, ram, events, plan.frame_bytes) for link in links if link.traits.writes]
    patience = Patience(
        prefill_rate if settings.load_or_recompute else None,
        settings.tier_min_tokens if settings.load_or_recompute else 0,
        settings.lookup_timeout_s * _AWAITED_SHARE,
    )
    readable = [link for link in links if link.traits.reads]
    prefetches = Prefetches(readable, ram, sum(plan.frame_bytes), transfers.read, patience)
    return Tiers(links, outbox, ram, prefetches, writers), writers


def open_operator(
    settings: Settings, plan: PoolPlan, ram: Ram, tiers: Tiers, movers: Movers, eraser: Eraser
) -> Operator:
    preloads, frame_bytes = Preloads(ram, tiers.prefetches), sum(plan.frame_bytes)
    most_bytes = settings.max_pinned_bytes
    pinner = Pinner(ram, tiers.links, preloads, movers.backups, frame_bytes, most_bytes)
    warm_start = WarmStart(ram, tiers.links if settings.warm_start else (), preloads)
    return Operator(eraser, pinner, warm_start, preloads)
