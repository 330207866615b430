"""Estimates a model's KV from the usual fields of a config, where vLLM can't be asked."""

import math
from collections import Counter
from typing import Any

from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.sizes import KVSizes
from ..errors import UsageError

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
KV_DTYPES = tuple(_DTYPE_BYTES)
_LAYER_KINDS = {
    "full_attention": Kind.FULL,
    "attention": Kind.FULL,
    "sliding_attention": Kind.SLIDING_WINDOW,
    "chunked_attention": Kind.CHUNKED_LOCAL,
    "mamba": Kind.MAMBA,
    "linear_attention": Kind.MAMBA,
    "mlp": None,
    "moe": None,
}
_PATTERN_LETTERS = {"*": "attention", "M": "mamba", "-": "mlp", "E": "moe"}


def estimate(
    config: dict[str, Any], block_tokens: int, kv_dtype: str | None, tp: int
) -> tuple[KVSizes, list[int]]:
    """On one of `tp` ranks. Also returns each group's number of layers."""
    try:
        config = config | config.get("text_config", {})
        own_bytes = _DTYPE_BYTES.get(config.get("dtype") or config.get("torch_dtype") or "", 2)
        item_bytes = _DTYPE_BYTES[kv_dtype] if kv_dtype else own_bytes
        groups: list[KVGroup] = []
        sizes, counts = [], _count_layers(config)
        for kind, layers in counts.items():
            tokens = block_tokens if kind in (Kind.FULL, Kind.MAMBA) else math.gcd(block_tokens, 16)
            groups.append(KVGroup(len(groups), kind, tokens, _span(config, kind)))
            if kind is Kind.MAMBA:
                sizes.append(layers * (_state_items(config) // tp) * own_bytes)
            else:
                sizes.append(layers * tokens * _token_items(config, tp) * item_bytes)
        if not sizes or min(sizes) <= 0:
            raise ValueError("it has no KV")
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(f"That config gives no size of the KV ({error!r}).") from None
    return KVSizes(KVLayout(tuple(groups), block_tokens), tuple(sizes)), list(counts.values())


def _first(config: dict[str, Any], *names: str) -> Any:
    for name in names:
        if config.get(name) is not None:
            return config[name]
    raise KeyError(names[0])


def _count_layers(config: dict[str, Any]) -> Counter[Kind]:
    names = config.get("layer_types") or config.get("layers_block_type")
    if pattern := config.get("hybrid_override_pattern"):
        names = [_PATTERN_LETTERS[letter] for letter in pattern]
    if not names:
        names = _implied_layers(config, _first(config, "num_hidden_layers", "n_layer"))
    return Counter(kind for name in names if (kind := _LAYER_KINDS[name]))


def _implied_layers(config: dict[str, Any], count: int) -> list[str]:
    """Older configs give a period instead of a list."""

    def every(period: int, other: str) -> list[str]:
        return ["attention"] * (count // period) + [other] * (count - count // period)

    family = config.get("model_type", "")
    if period := config.get("full_attention_interval") or config.get("attn_layer_period"):
        return every(period, "mamba")
    if (indices := config.get("attn_layer_indices")) is not None:
        return ["attention"] * len(indices) + ["mamba"] * (count - len(indices))
    if family == "falcon_h1":  # Each layer has both.
        return ["attention", "mamba"] * count
    if "mamba" in family:
        return ["mamba"] * count
    if config.get("attention_chunk_size"):
        return every(4, "chunked_attention")
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        default = 2 if family == "gemma2" else 6 if family.startswith("gemma3") else count + 1
        return every(config.get("sliding_window_pattern") or default, "sliding_attention")
    return ["attention"] * count


def _span(config: dict[str, Any], kind: Kind) -> int:
    if kind is Kind.SLIDING_WINDOW:
        return int(config["sliding_window"]) - 1
    return int(config["attention_chunk_size"]) if kind is Kind.CHUNKED_LOCAL else 0


def _token_items(config: dict[str, Any], tp: int) -> int:
    """For one token in one attention layer."""
    if config.get("kv_lora_rank"):
        return int(config["kv_lora_rank"] + config["qk_rope_head_dim"])
    heads = _first(config, "num_attention_heads", "n_head")
    head_size = config.get("head_dim") or _first(config, "hidden_size", "n_embd") // heads
    return int(2 * max((config.get("num_key_value_heads") or heads) // tp, 1) * head_size)


def _state_items(config: dict[str, Any]) -> int:
    """In one recurrent layer: the state, and the convolution's last inputs."""
    if "linear_num_value_heads" in config:  # Gated DeltaNet.
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        history = config["linear_conv_kernel_dim"] - 1
        return int(values * config["linear_key_head_dim"] + (2 * keys + values) * history)
    state = _first(config, "mamba_d_state", "ssm_state_size", "state_size")
    history = _first(config, "mamba_d_conv", "conv_kernel") - 1
    if "mamba_num_heads" in config:
        inner = config["mamba_num_heads"] * config["mamba_head_dim"]
    else:
        inner = (
            config.get("mamba_d_ssm")
            or _first(config, "mamba_expand", "expand") * config["hidden_size"]
        )
    groups = config.get("mamba_n_groups") or config.get("n_groups") or 0  # Mamba-1 has none.
    return int(inner * state + (inner + 2 * groups * state) * history)
