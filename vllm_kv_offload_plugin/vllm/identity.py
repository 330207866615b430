"""Describes a worker's config, device and pages. A change here changes stored keys."""

import os
import platform
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..handlers.pages import DevicePages
from ..worker.identity import Engine
from . import compat, description, internals
from .model import Model


def describe(
    vllm_config: VllmConfig,
    kv_cache_config: KVCacheConfig,
    model: Model,
    pages: DevicePages,
    stored: Sequence[Sequence[torch.Tensor]] | None,
) -> Engine:
    """Call it while the KV caches are being registered. Nothing is `stored` without tiers."""
    config, parallel = vllm_config.model_config, vllm_config.parallel_config
    runner = internals.find_model_runner()

    def models() -> list[torch.nn.Module]:
        if runner is None:
            raise RuntimeError("this model runner does not show its model")
        return internals.models_of(runner)

    if stored is None:
        return Engine("", None, None, None, models)
    return Engine(
        label(vllm_config, f"TP {parallel.tensor_parallel_size}"),
        describe_settings(vllm_config, kv_cache_config, model, pages),
        _describe_pages(vllm_config, model, pages, stored),
        (config.model, config.revision),
        models,
    )


def label(config: VllmConfig, tp: str) -> str:
    name, stages = config.model_config.served_model_name, config.parallel_config
    return f"{name} (vLLM {compat.RELEASE}, {tp}, PP {stages.pipeline_parallel_size})"


def backend_of(config: VllmConfig, layer: str) -> str | None:
    module = config.compilation_config.static_forward_context.get(layer)
    find = getattr(module, "get_attn_backend", None)
    return find().__qualname__ if find else None


def describe_settings(
    vllm_config: VllmConfig,
    kv_cache_config: KVCacheConfig,
    model: Model,
    pages: DevicePages,
    has_tp: bool = True,
) -> dict[str, Any]:
    device = pages.device
    return description.of_all_kv(vllm_config, any_tp=not has_tp) | {
        "layout": kv_cache_config.kv_cache_layout,
        "groups": [(g.kind.name, g.block_tokens, g.span_tokens) for g in model.layout.groups],
        "device": _describe_cpu()
        if device.type == "cpu"
        else [device.type, bool(torch.version.hip)],
    }


def _describe_cpu() -> list[Any]:
    """vLLM's CPU attention packs a page for the instruction set."""
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)()
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), has_amx]


def _describe_pages(
    vllm_config: VllmConfig,
    model: Model,
    pages: DevicePages,
    stored: Sequence[Sequence[torch.Tensor]],
) -> list[Any]:
    """Nothing here depends on the number of blocks, which differs from one start to the next."""

    def order(layer: torch.Tensor) -> list[int]:
        dims = [dim for dim in range(layer.dim()) if layer.shape[dim] > 1]
        return sorted(dims, key=layer.stride)

    return [
        [[(name, backend_of(vllm_config, name)) for name in names] for names in model.layer_names],
        [[(t.dtype, tuple(t.shape[1:]), order(t)) for t in group] for group in pages.layers],
        [[region.shape[1] for region in group] for group in stored],
    ]


def hashes_differ_between_starts(vllm_config: VllmConfig) -> bool:
    algorithm = vllm_config.cache_config.prefix_caching_hash_algo
    return algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ
