"""Builds RAM and the tiers' planners from the workers' handshake."""

import math
from collections.abc import Sequence

from .. import storage
from ..cache.budget import PoolPlan
from ..cache.host_cache import HostCache, longest_request
from ..cache.ram import Ram
from ..jobs import JobTable
from ..observe.events import Announcer, Events
from ..observe.metrics import Tally
from ..spec import OffloadingSpec, find_policy
from ..storage.format.grid import pack_chunks, span_chunks
from ..storage.tier import Tier
from ..tiering.link import TierLink, TierTraits
from ..tiering.staging import Staging
from ..tiering.tasks import TierOrder
from ..vllm.model import Model


def set_staging_aside(
    spec: OffloadingSpec, model: Model, plan: PoolPlan, tiers: Sequence[Tier]
) -> Staging | None:
    """Only if some prompt can be too long for RAM."""
    layout = model.layout
    longest = longest_request(layout, plan.block_frames, plan.frame_count) * layout.chunk_tokens
    # Pieces pass no manager, so they would get around a spec's own.
    has_own_managers = type(spec).create_manager is not OffloadingSpec.create_manager
    if not tiers or has_own_managers or model.max_tokens < longest + layout.chunk_tokens:
        return None
    span = math.lcm(*(span_chunks(layout, tier) for tier in tiers))
    staging = Staging(layout, plan.block_frames, plan.frame_count, max(plan.frame_bytes), span)
    return staging if staging.bays else None


def open_ram(
    spec: OffloadingSpec, plan: PoolPlan, frame_count: int, events: Events | None, on_device: int
) -> Ram:
    settings, frame_bytes = spec.settings, sum(plan.frame_bytes)
    announcer = events and Announcer(events, "CPU")
    cache = HostCache(
        spec.layout,
        plan.block_frames,
        frame_count,
        find_policy(settings.eviction_policy, settings.cache_policy_module_path),
        store_threshold=settings.store_threshold,
        history_chunks=settings.max_tracker_size,
        quotas={name: size // frame_bytes for name, size in settings.tenant_quotas.items()},
        on_removal=announcer.removed if announcer else None,
    )
    return Ram(
        cache,
        spec.create_manager,
        retained_share=settings.max_retained_share,
        on_stored=announcer.stored_blocks if announcer else None,
        device_chunks=on_device,
    )


def link_tiers(
    tiers: Sequence[Tier], model: Model, chunk_bytes: int, jobs: JobTable, tally: Tally
) -> tuple[list[TierLink], list[TierOrder]]:
    """The links, and the list that they put their orders in."""
    outbox: list[TierOrder] = []
    all_traits = [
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
    return [TierLink(traits, jobs, tally, outbox) for traits in all_traits], outbox
