"""The one description of all in vLLM's configs that shapes KV. A change here changes stored keys.

`tests/worker/test_description.py` lists every other field, and fails on one that it does not know.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from ..messages import MediaSettings
from ..worker.checkpoints import local_folder
from ..worker.identity import as_text, digest
from . import compat

# Parts of a model's config that say where it came from, and not what it computes.
_ORIGIN_KEYS = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_CACHE = (
    "cache_dtype",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "kv_sharing_fast_prefill",
    *(["sliding_window_cache_dtype"] if compat.RELEASE >= "0.36" else []),
)
_PARALLEL = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "cp_kv_cache_interleave_size",
)
# These count only where they are set, so that all other engines keep the keys of earlier releases.
_WHERE_SET = {
    "model_config": ("code_revision", "model_class_overrides"),
    "attention_config": ("use_non_causal",),
    "speculative_config": ("code_revision", "kv_cache_dtype", "speculator_options"),
}
_ADAPTERS = (
    "lora_dtype",
    "target_modules",
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
)
_MEDIA = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_device_do_normalize",
    "mm_encoder_attn_backend",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
# Some models normalize on the device, so the tensors that the scheduler sees don't show these.
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def of_all_kv(config: VllmConfig, *, any_tp: bool = False) -> dict[str, Any]:
    speculative = config.speculative_config
    draft = speculative and speculative.draft_model_config
    parallel = [name for name in _PARALLEL if not any_tp or name != "tensor_parallel_size"]
    description = {
        "vllm": compat.RELEASE,
        "model": _of_model(config.model_config),
        "draft": draft and [speculative.method, _of_model(draft)],
        "multimodal": None,  # It shapes no text. See `of_media`.
        "cache": _values(config.cache_config, _CACHE),
        "parallel": _values(config.parallel_config, parallel),
    }
    where_set = {
        f"{part}.{name}": getattr(getattr(config, part), name, None)
        for part, names in _WHERE_SET.items()
        for name in names
    }
    if any_tp:  # The weights are then known by their files, from before they were quantized.
        where_set["quantization_config"] = config.model_config.quantization_config
    return description | {name: value for name, value in where_set.items() if value}


def of_adapters(config: VllmConfig) -> list[Any]:
    return _values(config.lora_config, _ADAPTERS)


def of_media(config: VllmConfig) -> MediaSettings:
    model = config.model_config
    if (media := model.multimodal_config) is None:
        return MediaSettings()
    folder = local_folder(model.model, "config.json", model.revision)
    files = [folder / name for name in _PROCESSOR_FILES] if folder else []
    if media.mm_encoder_fp8_scale_path:
        files.append(Path(media.mm_encoder_fp8_scale_path))
    contents = [file.read_bytes().hex() if file.is_file() else None for file in files]
    return MediaSettings(media.mm_hasher_algorithm, digest([_values(media, _MEDIA), contents]))


def _values(config: object, names: Iterable[str]) -> list[Any]:
    """Not every release has every field."""
    return [getattr(config, name, None) for name in names]


def _of_model(config: ModelConfig) -> list[Any]:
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
