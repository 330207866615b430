"""Reads vLLM's config, and builds each half from it."""

import atexit
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from .. import preflight
from ..config import Settings
from ..logs import logger
from ..messages import Handshake
from ..spec import OffloadingSpec
from ..storage import ignored_settings
from ..storage.tier import Tier
from ..worker.adapters import AdapterDigests
from ..worker.half import WorkerHalf
from ..worker.identity import Identity
from ..worker.startup import Sources, Storage, start_worker
from . import description, identity, internals, peers
from .canonical import canonical_slices
from .device_memory import check_page_tables
from .model import Model
from .reuse import why_layers_forbid_reuse
from .tensors import find_pages, stored_regions

# After a pause this long between two steps, the weights are sampled. That waits for the device, so
# it must be rare where no trainer is expected.
_SHORTEST_UPDATE_S, _SHORTEST_EXPECTED_UPDATE_S = 0.1, 0.005
# Less than the 30 s that Kubernetes gives a pod by default.
_STOP_S = 20


def allow_time_to_stop() -> None:
    """In the process that starts the engine, and would by default kill it at once on SIGTERM.

    The engine still aborts its requests. It then steps until our writes have ended, and exits.
    """
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(_STOP_S))
    # At a script's end, another finalizer of vLLM's would come first, and allow only 5 s.
    atexit.unregister(internals.stop_engines)
    atexit.register(internals.stop_engines)


def prepare_scheduler(
    config: VllmConfig, settings: Settings, model: Model, tiers: Sequence[Tier]
) -> None:
    transfer_config = config.kv_transfer_config
    for note in ignored_settings(transfer_config.kv_connector_extra_config, tiers):
        logger.info("%s", note)
    for name, mistake in preflight.mistakes(settings, tiers):
        logger.warning("KV offloading, %s: %s", name, mistake)
    if tiers and identity.hashes_differ_between_starts(config):
        logger.warning(
            "No other engine, and no later start, can hit on this engine's stored KV: its prefix "
            "hashes have a random seed. Use --prefix-caching-hash-algo sha256, or set "
            "PYTHONHASHSEED to the same value everywhere."
        )
    media = config.model_config.multimodal_config
    if media and media.allow_missing_mm_embeddings and transfer_config.is_kv_consumer:
        logger.warning(
            "With kv_role %s, vLLM lets clients send embeddings in place of images, which it "
            'means for trusted clients only. KV offloading needs only "kv_role": "kv_producer".',
            transfer_config.kv_role,
        )
    if model.idle_reason:
        logger.warning("KV offloading is off: %s.", model.idle_reason)
    elif transfer_config.kv_load_failure_policy != "recompute":
        transfer_config.kv_load_failure_policy = "recompute"
        logger.info("Set kv_load_failure_policy to recompute: a failed load is only a miss.")


def trace_path(config: VllmConfig, settings: Settings) -> Path | None:
    if settings.record_trace is None:
        return None
    # Each replica has a cache of its own, and so a trace of its own.
    replica = config.parallel_config.data_parallel_index
    return Path(settings.record_trace + (f".dp{replica}" if replica else "")).expanduser()


def build_worker(
    config: VllmConfig,
    kv_cache_config: KVCacheConfig,
    kv_caches: Mapping[str, Any],
    model: Model,
    spec: OffloadingSpec,
    tiers: Sequence[Tier],
    clock: Callable[[], float],
) -> tuple[WorkerHalf, Handshake] | tuple[None, None]:
    """Without the workers' handshake, the scheduler builds no half either."""
    if model.idle_reason:
        return None, None
    place = peers.find_peers(config, kv_cache_config)
    if reason := next(
        filter(None, place.gather(why_layers_forbid_reuse(config, kv_cache_config))), None
    ):
        if place.rank == 0:
            logger.warning("KV offloading is off: %s.", reason)
        return None, None
    pages, storage = find_pages(model, kv_cache_config, kv_caches), None
    regions = stored_regions(config, model, kv_cache_config, pages) if tiers else None
    if regions is not None:
        slices = None
        if spec.settings.canonical_layout:
            slices = canonical_slices(config, kv_cache_config, model, pages, place)
        storage = Storage(tiers, regions, slices)
    sources = Sources(
        Identity(identity.describe(config, kv_cache_config, model, pages, regions), place.rank),
        _find_adapters(config),
        description.of_media(config),
        partial(internals.encoded_media, internals.find_model_runner()),
        _SHORTEST_EXPECTED_UPDATE_S if config.weight_transfer_config else _SHORTEST_UPDATE_S,
    )
    return start_worker(spec, pages, place, storage, sources, clock, check_page_tables)


def _find_adapters(config: VllmConfig) -> AdapterDigests | None:
    if config.lora_config is None:
        return None
    source = internals.RunnerAdapters(internals.find_model_runner())
    return AdapterDigests(source, description.of_adapters(config))
