"""At start, the workers of a replica agree on their pools, and map them."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..cache.budget import PoolPlan, plan_pools
from ..cache.groups import KVLayout
from ..handlers.numa import cpus_near
from ..handlers.pages import DevicePages
from ..handlers.placement import Placement
from ..handlers.pool import HostPool, SharedFile
from ..logs import logger
from .host_memory import check_host_memory


class Peers(NamedTuple):
    """This worker's place among those of its replica."""

    rank: int
    """TP ranks are consecutive."""
    gather: Callable[[Any], list[Any]]
    """Each worker passes a value, and gets those of all, in the order of their ranks."""
    total: int
    equal_ranks: int
    """Each so many consecutive ranks hold the same bytes."""
    local_replicas: int
    """Data-parallel replicas on this host."""
    gather_experts: Callable[[Any], list[Any]]
    """Like `gather`, over the replicas that hold one model's experts between them."""


@dataclass(frozen=True)
class Share:
    plan: PoolPlan
    pool: HostPool | None
    """None on a pipeline stage that has no KV to offload."""
    stores: bool
    """False if another worker maps the same pool, and stores the same bytes."""
    placement: Placement


class _Worker(NamedTuple):
    host: str
    block_bytes: tuple[int, ...]
    equal_ranks: int


def claim_share(
    peers: Peers,
    layout: KVLayout,
    pages: DevicePages,
    budget: int,
    tier_bytes: int = 0,
    *,
    defers: bool = False,
    has_helpers: bool = False,
) -> Share:
    """Every worker calls this. `tier_bytes` is what tiers may take of the host's memory."""
    host, block_bytes = socket.gethostname(), pages.block_bytes
    workers: list[_Worker] = peers.gather(_Worker(host, block_bytes, peers.equal_ranks))
    owners, shared_fd = _share_pools(peers, workers)
    try:
        pools = sorted(set(owners))
        plan = plan_pools(budget, [workers[owner].block_bytes for owner in pools], layout)
        frame_bytes = dict(zip(pools, plan.frame_bytes, strict=True))
        local_bytes = sum(
            size for owner, size in frame_bytes.items() if workers[owner].host == host
        )
        local_ranks = sum(worker.host == host for worker in workers)
        check_host_memory(
            plan.frame_count * local_bytes, local_ranks, peers.local_replicas, tier_bytes
        )
    except ValueError:
        if shared_fd is not None:
            os.close(shared_fd)
        raise
    owner = owners[peers.rank]
    placement = Placement(
        cpus_near(pages.device), owners[: peers.rank].count(owner), owners.count(owner)
    )
    pool = None
    if any(block_bytes):
        pool = HostPool(
            plan.frame_count,
            frame_bytes[owner],
            plan.block_frames,
            shared_fd,
            defers=defers,
            has_helpers=has_helpers,
        )
        placement.claim_start(pool)
    if len(pools) < len(workers):
        peers.gather(None)  # Or one's claiming would overwrite another's checks.
    return Share(plan, pool, owner == peers.rank, placement)


def _share_pools(peers: Peers, workers: list[_Worker]) -> tuple[list[int], int | None]:
    """The rank that owns each rank's pool, and this rank's file if its pool is shared."""
    first_of_kind: dict[tuple[str, int], int] = {}
    owners = [
        first_of_kind.setdefault((worker.host, rank - rank % worker.equal_ranks), rank)
        for rank, worker in enumerate(workers)
    ]
    alone = list(range(len(workers)))
    if owners == alone:
        return alone, None
    owner = owners[peers.rank]
    shares = owners.count(owner) > 1
    own_file = SharedFile.create() if shares and owner == peers.rank else None
    files = peers.gather(own_file)
    fd = problem = None
    try:
        fd = files[owner].open() if shares else None
    except OSError as error:
        problem = str(error)
    problem = next(filter(None, peers.gather(problem)), None)
    if own_file:
        os.close(own_file.fd)
    if problem is None:
        return owners, fd
    if fd is not None:
        os.close(fd)
    logger.warning(
        "Ranks that hold equal KV can't map one pool (%s), so each keeps a copy, and fewer tokens "
        "fit. Run a host's workers as one user, in one process namespace.",
        problem,
    )
    return alone, None
