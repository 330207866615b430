"""Claims a worker's pool, proves its handler, and opens its tiers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..cache.groups import KVLayout
from ..handlers.pages import DevicePages, places_in_block
from ..handlers.pool import HostPool
from ..handlers.proof import open_proven_handler, prove_plain_handler
from ..messages import Handshake, MediaSettings
from ..spec import OffloadingSpec
from ..storage.access import RecordLayout
from ..storage.format.catalog import Namespace
from ..storage.records.pool_bytes import GatheredBytes, Places, PoolBytes
from ..storage.tier import Tier
from .adapters import AdapterDigests
from .checks import Checks, Weights
from .half import WorkerHalf
from .helper.jobs import runs_apart
from .identity import Identity
from .naming import Naming
from .ranks import Peers, claim_share
from .tiers import TierWorker


class Storage(NamedTuple):
    tiers: Sequence[Tier]
    regions: Sequence[Sequence[torch.Tensor]]
    """For each group, the bytes of a block that its records hold."""
    slices: Sequence[tuple[Namespace, Places]] | None
    """With `canonical_layout`: how a block is cut into records that fit any TP size."""


class Sources(NamedTuple):
    """All that shapes this worker's KV, beyond the tokens."""

    identity: Identity
    adapters: AdapterDigests | None
    media: MediaSettings
    encoded_media: Callable[[], set[str]]
    shortest_update_s: float


def start_worker(
    spec: OffloadingSpec,
    pages: DevicePages,
    peers: Peers,
    storage: Storage | None,
    sources: Sources,
    clock: Callable[[], float],
    check_pinning: Callable[[int], None] = lambda pool_bytes: None,
) -> tuple[WorkerHalf, Handshake]:
    settings, layout = spec.settings, spec.layout
    share = claim_share(
        peers,
        layout,
        pages,
        settings.cpu_bytes_to_use,
        sum(tier.host_bytes() for tier in storage.tiers) if storage else 0,
        defers=settings.async_init,
        has_helpers=storage is not None and any(map(runs_apart, storage.tiers)),
    )
    pool = share.pool
    check_pinning(pool.size if pool else 0)
    if pool and settings.async_init:
        prove_plain_handler(pages, pool)
    handler = open_proven_handler(spec.create_handler, pages, pool) if pool else None
    tiers, chunk_bytes = None, 0
    may_change = not settings.weights_are_fixed
    weights = Weights(sources.identity, sources.encoded_media, peers) if may_change else None
    if storage:
        fingerprint = weights.fingerprint if weights else sources.identity()
        naming, chunk_bytes = _name_records(storage, fingerprint, layout, pages, pool, peers)
        groups = [group for group, size in enumerate(pages.block_bytes) if size]
        own = storage.tiers if pool and share.stores else ()
        tiers = TierWorker(own, layout, groups, naming, settings, clock, pool.fd if pool else None)
    checks = Checks(weights, sources.adapters, tiers, peers, sources.shortest_update_s, clock)
    handler_name = type(handler).__name__ if handler else None
    return (
        WorkerHalf(pages, share, handler, tiers, checks, settings, clock),
        Handshake(share.plan, handler_name, peers.total, chunk_bytes, may_change, sources.media),
    )


def _name_records(
    storage: Storage,
    fingerprint: Namespace | None,
    layout: KVLayout,
    pages: DevicePages,
    pool: HostPool | None,
    peers: Peers,
) -> tuple[Naming, int]:
    """Also returns the `chunk_bytes` of the layout that is written."""

    def largest_chunk(cuts: Sequence[Places]) -> int:
        sizes = [_largest_dense_chunk(layout, places) for places in cuts]
        return int(max(peers.gather(max(sizes, default=0))))

    def in_pool(places: Places, kind: type[PoolBytes]) -> PoolBytes | None:
        return kind(pool.array, pool.frame_bytes, pool.block_frames, places) if pool else None

    whole = [places_in_block(pages, group, parts) for group, parts in enumerate(storage.regions)]
    written_bytes = whole_bytes = largest_chunk([whole])
    canonical = None
    if storage.slices is not None:
        written_bytes = largest_chunk([places for _, places in storage.slices])
        slices = [
            (namespace, own)
            for namespace, places in storage.slices
            if (own := in_pool(places, GatheredBytes))
        ]
        canonical = RecordLayout(slices, written_bytes)
    naming = Naming(fingerprint, peers, in_pool(whole, PoolBytes), whole_bytes, canonical)
    return naming, written_bytes


def _largest_dense_chunk(layout: KVLayout, places: Places) -> int:
    """In the bytes that records hold."""
    sizes = [
        sum(map(len, places[group.index])) * (layout.chunk_tokens // group.block_tokens)
        for group in layout.groups
        if not group.is_sparse
    ]
    return max(sizes, default=0)
