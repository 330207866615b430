"""Builds what the two halves need at start."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config import Settings
from ..logs import logger
from ..spec import OffloadingSpec
from ..storage import create_tiers
from ..storage.mover import Mover
from ..storage.tier import Tier
from ..transfer.pages import places_in_block
from ..transfer.proof import open_proven_handler
from . import ranks
from .messages import Handshake
from .model import Model
from .recorder import TraceRecorder
from .tensors import find_pages, stored_regions
from .tiers.identity import Identity, hashes_differ_between_starts
from .tiers.worker import TierWorker
from .worker import WorkerHalf


def usable_tiers(vllm_config: Any, settings: Settings, *, logs: bool) -> list[Tier]:
    tiers = create_tiers(settings.secondary_tiers)
    if tiers and vllm_config.weight_transfer_config and not settings.weights_are_fixed:
        if logs:
            logger.warning(
                "secondary_tiers are not used: with weight_transfer_config the weights may change "
                "at any time. If they never do, set weights_are_fixed."
            )
        return []
    if tiers and logs and hashes_differ_between_starts(vllm_config):
        logger.warning(
            "No other engine, and no later start, can hit on this engine's stored KV: its prefix "
            "hashes have a random seed. Use --prefix-caching-hash-algo sha256, or set "
            "PYTHONHASHSEED to the same value everywhere."
        )
    return tiers


def open_recorder(vllm_config: Any, spec: OffloadingSpec, now: float) -> TraceRecorder | None:
    settings = spec.settings
    if settings.record_trace is None:
        return None
    # Each replica has a cache of its own, and so a trace of its own.
    replica = vllm_config.parallel_config.data_parallel_index
    path = Path(settings.record_trace + (f".dp{replica}" if replica else "")).expanduser()
    return TraceRecorder(path, settings.record_trace_max_bytes, spec.layout.chunk_tokens, now)


def start_worker(
    vllm_config: Any,
    kv_cache_config: Any,
    model: Model,
    spec: OffloadingSpec,
    tiers: Sequence[Tier],
    kv_caches: Mapping[str, Any],
    clock: Callable[[], float],
) -> tuple[WorkerHalf, Handshake]:
    settings, parallel = spec.settings, vllm_config.parallel_config
    pages = find_pages(model, kv_cache_config, kv_caches)
    peers, equal_ranks = ranks.find_peers(), kv_cache_config.kv_tp_replicas
    # vLLM tells a dense model's replicas that they are alone, but leaves them their rank.
    replicas = max(parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
    share = ranks.claim_share(
        peers,
        model.layout,
        pages,
        settings.cpu_bytes_to_use,
        equal_ranks,
        replicas,
        defers=settings.async_init,
    )
    handler = tier_worker = None
    if pool := share.pool:
        handler = open_proven_handler(spec.create_handler, pages, pool)
        if tiers and share.stores:
            stored = stored_regions(vllm_config, model, kv_cache_config, pages)
            places = [places_in_block(pages, group, parts) for group, parts in enumerate(stored)]
            mover = Mover(pool.array, pool.frame_bytes, pool.block_frames, places)
            identity = Identity(vllm_config, kv_cache_config, model, pages, stored, peers.rank)
            tier_worker = TierWorker(tiers, model.layout, mover, identity, settings, clock)
    return (
        WorkerHalf(pages, share, handler, tier_worker, settings, clock),
        Handshake(share.plan, type(handler).__name__ if handler else None, parallel.world_size),
    )
