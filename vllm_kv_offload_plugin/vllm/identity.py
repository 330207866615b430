"""Describes all in vLLM's config that shapes the KV bytes. A change here changes stored keys."""

import os
import platform
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..handlers.pages import DevicePages
from ..messages import MediaSettings
from ..worker.identity import Engine, as_text, digest
from . import compat, internals
from .model import Model

# Parts of a model's config that say where it came from, and not what it computes.
_ORIGIN_KEYS = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_CACHE_SETTINGS = (
    "cache_dtype",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "kv_sharing_fast_prefill",
    *(["sliding_window_cache_dtype"] if compat.RELEASE >= "0.36" else []),
)
_MEDIA_SETTINGS = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_backend",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
_PARALLEL_SETTINGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "cp_kv_cache_interleave_size",
)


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


def describe_adapters(config: VllmConfig) -> object:
    return config.lora_config.target_modules


def describe_media(config: VllmConfig) -> MediaSettings:
    if (media := config.model_config.multimodal_config) is None:
        return MediaSettings()
    return MediaSettings(
        media.mm_hasher_algorithm, digest([getattr(media, n) for n in _MEDIA_SETTINGS])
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
    speculative, device = vllm_config.speculative_config, pages.device
    parallel = [name for name in _PARALLEL_SETTINGS if has_tp or name != "tensor_parallel_size"]
    draft = speculative and speculative.draft_model_config
    multimodal = vllm_config.model_config.multimodal_config
    return {
        "vllm": compat.RELEASE,
        "model": _describe_model(vllm_config.model_config),
        "draft": draft and [speculative.method, _describe_model(draft)],
        "multimodal": multimodal and [getattr(multimodal, name) for name in _MEDIA_SETTINGS],
        "cache": [getattr(vllm_config.cache_config, name, None) for name in _CACHE_SETTINGS],
        "parallel": [getattr(vllm_config.parallel_config, name) for name in parallel],
        "layout": kv_cache_config.kv_cache_layout,
        "groups": [(g.kind.name, g.block_tokens, g.span_tokens) for g in model.layout.groups],
        "device": _describe_cpu()
        if device.type == "cpu"
        else [device.type, bool(torch.version.hip)],
    }


def _describe_model(config: ModelConfig) -> list[Any]:
    settings = _without_origin(config.hf_config.to_dict())
    # Only with these does the longest length choose the RoPE frequencies.
    scales_by_length = any(
        kind in as_text(settings) for kind in ('"longrope"', '"su"', '"dynamic"')
    )
    length = config.max_model_len if scales_by_length else None
    return [settings, config.dtype, config.quantization, config.disable_sliding_window, length]


def _without_origin(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(k): _without_origin(v) for k, v in value.items() if k not in _ORIGIN_KEYS}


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
