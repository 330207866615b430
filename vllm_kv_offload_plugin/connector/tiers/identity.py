"""Gathers all that shaped a worker's KV bytes, beyond the tokens, into its stored keys."""

import hashlib
import json
import os
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from ...logs import logger
from ...storage.catalog import Namespace
from ...transfer.pages import DevicePages
from .. import compat
from ..model import Model
from .weights import digest_checkpoint, digest_tensors

# Parts of a model's config that say where it came from, and not what it computes.
_ORIGIN_KEYS = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_CACHE_SETTINGS = (
    "cache_dtype",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "kv_sharing_fast_prefill",
)
_PARALLEL_SETTINGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "cp_kv_cache_interleave_size",
)


class Identity:
    """Call it for the namespace of the weights that are in memory now, or None if unknown."""

    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: Any,
        model: Model,
        pages: DevicePages,
        stored: Sequence[Sequence[torch.Tensor]],
        shard: int,
    ) -> None:
        self._model_config = vllm_config.model_config
        self._runner = compat.find_model_runner()
        self._engine = _digest(describe_engine(vllm_config, kv_cache_config, model, pages.device))
        self._shard = _digest([shard, describe_pages(vllm_config, model, pages, stored)])
        parallel = vllm_config.parallel_config
        self._label = (
            f"{self._model_config.served_model_name} (vLLM {compat.RELEASE}, "
            f"TP {parallel.tensor_parallel_size}, PP {parallel.pipeline_parallel_size})"
        )
        self._checkpoint: bytes | None = None
        self._is_first = True

    def __call__(self) -> Namespace | None:
        started = time.perf_counter()
        try:
            weights = self._digest_weights()
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            logger.warning("No KV tier is used, since the weights can't be read: %r", error)
            return None
        logger.info("Fingerprinted the weights in %.2f s.", time.perf_counter() - started)
        return Namespace(
            hashlib.sha256(self._engine + (self._checkpoint or b"")).digest(),
            hashlib.sha256(self._shard + weights).digest(),
            self._label,
        )

    def _digest_weights(self) -> bytes:
        is_first, self._is_first = self._is_first, False
        if self._runner is None:
            raise RuntimeError("this model runner does not show its model")
        tensors = _tensors(compat.models_of(self._runner))
        # Some kernels repack a weight out of sight, and leave an empty one behind.
        hidden = any(name.endswith(".weight") and not t.numel() for name, t in tensors)
        if is_first and (folder := self._checkpoint_folder()):
            self._checkpoint = digest_checkpoint(folder, whole=hidden)
        if hidden and not (is_first and self._checkpoint):
            raise RuntimeError("they are repacked in memory, and no checkpoint is known to match")
        return digest_tensors(tensors)

    def _checkpoint_folder(self) -> Path | None:
        return _local_folder(self._model_config.model, "config.json", self._model_config.revision)


def _tensors(models: Sequence[torch.nn.Module]) -> list[tuple[str, torch.Tensor]]:
    """Parameters and persistent buffers, which include the KV scales."""
    return [
        (f"{index}.{name}", tensor)
        for index, model in enumerate(models)
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor)
    ]


def _local_folder(name: str, known_file: str, revision: str | None = None) -> Path | None:
    """A folder, or a Hugging Face repository that has been downloaded. Downloads nothing."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        cached = try_to_load_from_cache(name, known_file, revision=revision)
    except ValueError:  # Not a repository's name either.
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def locate_adapter(path: str) -> Path | None:
    return _local_folder(path, "adapter_config.json")


def describe_engine(
    vllm_config: Any, kv_cache_config: Any, model: Model, device: torch.device
) -> dict[str, Any]:
    speculative = vllm_config.speculative_config
    draft = speculative and speculative.draft_model_config
    multimodal = vllm_config.model_config.multimodal_config
    return {
        "vllm": compat.RELEASE,
        "model": _describe_model(vllm_config.model_config),
        "draft": draft and [speculative.method, _describe_model(draft)],
        "multimodal": multimodal and [multimodal.compute_hash(), multimodal.mm_processor_kwargs],
        "cache": [getattr(vllm_config.cache_config, name, None) for name in _CACHE_SETTINGS],
        "parallel": [getattr(vllm_config.parallel_config, name) for name in _PARALLEL_SETTINGS],
        "layout": kv_cache_config.kv_cache_layout,
        "groups": [(g.kind.name, g.block_tokens, g.span_tokens) for g in model.layout.groups],
        "device": _describe_cpu()
        if device.type == "cpu"
        else [device.type, bool(torch.version.hip)],
    }


def _describe_model(config: Any) -> list[Any]:
    settings = _without_origin(config.hf_config.to_dict())
    # Only with these does the longest length choose the RoPE frequencies.
    scales_by_length = any(kind in _text(settings) for kind in ('"longrope"', '"su"', '"dynamic"'))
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


def describe_pages(
    vllm_config: Any, model: Model, pages: DevicePages, stored: Sequence[Sequence[torch.Tensor]]
) -> list[Any]:
    """Nothing here depends on the number of blocks, which differs from one start to the next."""
    modules = vllm_config.compilation_config.static_forward_context

    def backend(name: str) -> str | None:
        find = getattr(modules.get(name), "get_attn_backend", None)
        return find().__qualname__ if find else None

    def order(layer: torch.Tensor) -> list[int]:
        dims = [dim for dim in range(layer.dim()) if layer.shape[dim] > 1]
        return sorted(dims, key=layer.stride)

    return [
        [[(name, backend(name)) for name in names] for names in model.layer_names],
        [[(t.dtype, tuple(t.shape[1:]), order(t)) for t in group] for group in pages.layers],
        [[region.shape[1] for region in group] for group in stored],
    ]


def _text(description: Any) -> str:
    def plain(value: Any) -> Any:
        return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)

    return json.dumps(description, sort_keys=True, default=plain)


def _digest(description: Any) -> bytes:
    return hashlib.sha256(_text(description).encode()).digest()


def hashes_differ_between_starts(vllm_config: Any) -> bool:
    algorithm = vllm_config.cache_config.prefix_caching_hash_algo
    return algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ
