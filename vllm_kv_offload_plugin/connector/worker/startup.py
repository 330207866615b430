"""Claims a worker's pool, proves its handler, and opens its tiers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...cache.groups import KVLayout
from ...spec import OffloadingSpec
from ...storage.format.catalog import Namespace
from ...storage.pool_bytes import PoolBytes
from ...storage.tier import Tier
from ...transfer.pages import DevicePages, places_in_block
from ...transfer.proof import open_proven_handler
from ..messages import Handshake
from .half import WorkerHalf
from .ranks import Peers, claim_share
from .tiers import TierWorker


class Storage(NamedTuple):
    tiers: Sequence[Tier]
    regions: Sequence[Sequence[torch.Tensor]]
    """For each group, the bytes of a block that its records hold."""
    identify: Callable[[], Namespace | None]


def start_worker(
    spec: OffloadingSpec,
    pages: DevicePages,
    peers: Peers,
    storage: Storage | None,
    clock: Callable[[], float],
) -> tuple[WorkerHalf, Handshake]:
    settings, layout = spec.settings, spec.layout
    tier_bytes = sum(tier._host_bytes() for tier in storage.tiers) if storage else 0
    share = claim_share(
        peers, layout, pages, settings.cpu_bytes_to_use, tier_bytes, defers=settings.async_init
    )
    regions = storage.regions if storage else ()
    places = [places_in_block(pages, group, parts) for group, parts in enumerate(regions)]
    chunk_bytes = max(peers.gather(_largest_dense_chunk(layout, places))) if storage else 0
    handler = tiers = None
    if pool := share.pool:
        handler = open_proven_handler(spec.create_handler, pages, pool)
        if storage and share.stores:
            in_pool = PoolBytes(pool.array, pool.frame_bytes, pool.block_frames, places)
            tiers = TierWorker(
                storage.tiers, layout, in_pool, chunk_bytes, storage.identify, settings, clock
            )
    handler_name = type(handler).__name__ if handler else None
    return (
        WorkerHalf(pages, share, handler, tiers, settings, clock),
        Handshake(share.plan, handler_name, peers.total, chunk_bytes),
    )


def _largest_dense_chunk(layout: KVLayout, places: Sequence[Sequence[range]]) -> int:
    """In the bytes that records hold."""
    sizes = [
        sum(map(len, places[group.index])) * (layout.chunk_tokens // group.block_tokens)
        for group in layout.groups
        if not group.is_sparse
    ]
    return max(sizes, default=0)
