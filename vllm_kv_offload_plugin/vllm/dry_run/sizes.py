"""The groups of a model's KV, and the RAM that their blocks take, from its config.json."""

from . import planning  # isort: skip

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_MODELS,
)
from vllm.model_executor.models import ModelRegistry
from vllm.utils.torch_utils import get_kv_cache_quant_algo_string
from vllm.v1.kv_cache_interface import MambaSpec

from ...cache.sizes import KVSizes
from ...config import Settings
from ..groups import describe_model
from ..tensors import layer_specs


def sizes_of(fields: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments` are for `EngineArgs`."""
    if not fields.keys() & {"architectures", "model_type", "text_config"}:
        raise ValueError("its config.json names no architecture and no model_type")
    if arguments.get("kv_cache_dtype", "auto") == "auto":
        arguments = arguments | {"kv_cache_dtype": _checkpoints_kv_dtype(fields)}
    with tempfile.TemporaryDirectory() as folder:
        config = planning.configure(Path(folder), _language_model(fields), **arguments)
        with planning.as_first_rank(config):
            kv_cache_config, _ = planning.plan(config)
        model = describe_model(config, kv_cache_config, Settings.parse({"cpu_bytes_to_use": 1}))
    if model.idle_reason:
        raise ValueError(model.idle_reason)
    pools = config.parallel_config.world_size // kv_cache_config.kv_tp_replicas
    groups = [specs.values() for specs in layer_specs(model, kv_cache_config)]
    sizes = [pools * sum(spec.page_size_bytes for spec in specs) for specs in groups]
    states = [spec for specs in groups for spec in specs if isinstance(spec, MambaSpec)]
    padding = pools * sum(spec.page_size_bytes - spec.real_page_size_bytes for spec in states)
    pages = [Counter(spec.page_size_bytes for spec in specs) for specs in groups]
    return {
        "groups": KVSizes(model.layout, tuple(sizes)).as_json(),
        "state_padding": padding,
        "pages": [(layers, size) for group in pages for size, layers in group.items()],
    }


def _checkpoints_kv_dtype(fields: dict[str, Any]) -> str:
    quantization = fields.get("quantization_config") or {}
    has_scales = quantization.get("kv_cache_scheme") is not None
    return get_kv_cache_quant_algo_string(quantization) or ("fp8" if has_scales else "auto")


def _language_model(fields: dict[str, Any]) -> dict[str, Any]:
    """Without what needs kernels, other files or the model's own code, and shapes no KV."""
    whole = "".join(fields.get("architectures") or ())
    if text := fields.get("text_config"):
        fields = {key: fields[key] for key in ("dtype", "torch_dtype") if key in fields} | text
    fields = {k: v for k, v in fields.items() if k not in ("quantization_config", "auto_map")}
    name = CAUSAL_MODELS.get(fields.get("model_type", ""))
    own_part = whole.replace("ForConditionalGeneration", "ForCausalLM")
    if not name and own_part in ModelRegistry.get_supported_archs():
        name = own_part
    if name and not fields.get("architectures"):
        fields["architectures"] = [name]  # vLLM would take the bare model, without its head.
    if "layer_types" in fields:
        fields.setdefault("num_hidden_layers", len(fields["layer_types"]))
    if fields.get("model_type") == "nemotron-nas":  # A Llama whose layers differ.
        blocks = [block | {"ffn": {"no_op": True}} for block in fields["block_configs"]]
        own = {"model_type": "llama", "architectures": ["DeciLMForCausalLM"]}
        return fields | own | {"block_configs": blocks}
    return fields
