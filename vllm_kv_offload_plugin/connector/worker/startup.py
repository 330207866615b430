"""Claims a worker's pool, proves its handler, and opens its tiers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...spec import OffloadingSpec
from ...storage.format.catalog import Namespace
from ...storage.mover import Mover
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
    share = claim_share(peers, layout, pages, settings.cpu_bytes_to_use, defers=settings.async_init)
    handler = tiers = None
    if pool := share.pool:
        handler = open_proven_handler(spec.create_handler, pages, pool)
        if storage and share.stores:
            places = [places_in_block(pages, n, parts) for n, parts in enumerate(storage.regions)]
            mover = Mover(pool.array, pool.frame_bytes, pool.block_frames, places)
            tiers = TierWorker(storage.tiers, layout, mover, storage.identify, settings, clock)
    return (
        WorkerHalf(pages, share, handler, tiers, settings, clock),
        Handshake(share.plan, type(handler).__name__ if handler else None, peers.total),
    )
