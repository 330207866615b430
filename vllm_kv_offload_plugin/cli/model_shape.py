"""Works out a model's KV groups and their bytes from its config.json."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..cache.groups import Kind, KVGroup, KVLayout
from .errors import UsageError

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


@dataclass(frozen=True)
class ModelShape:
    layout: KVLayout
    block_bytes: tuple[int, ...]
    layers: tuple[int, ...] = (1,)

    @property
    def token_bytes(self) -> int:
        """Of the full-attention layers, which grow with the prompt."""
        groups = zip(self.layout.groups, self.block_bytes, strict=True)
        return sum(size // group.block_tokens for group, size in groups if not group.is_sparse)


class PageShape(NamedTuple):
    layers: int
    page_bytes: int
    """Of one block in one layer."""


def page_shapes(model: str, block_tokens: int, kv_dtype: str | None, tp: int) -> list[PageShape]:
    """Of each group, on one of `tp` ranks."""
    shape = shape_of(model, block_tokens, kv_dtype, tp)
    return [
        PageShape(n, size // n) for n, size in zip(shape.layers, shape.block_bytes, strict=True)
    ]


def one_group(block_tokens: int) -> ModelShape:
    return ModelShape(KVLayout((KVGroup(0, Kind.FULL, block_tokens),), block_tokens), (1,))


def shape_of(model: str, block_tokens: int, kv_dtype: str | None, tp: int = 1) -> ModelShape:
    config = _load_config(model)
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
        raise UsageError(
            f"The KV size of {model} can't be worked out from its config ({error!r}). Leave out "
            "--model. The planner then takes --blocks, and vLLM logs its capacity in tokens."
        ) from None
    return ModelShape(KVLayout(tuple(groups), block_tokens), tuple(sizes), tuple(counts.values()))


def _load_config(model: str) -> dict[str, Any]:
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path /= "config.json"
        elif not path.exists():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        return dict(json.loads(path.read_bytes()))
    except Exception as error:  # The hub's client has many kinds.
        raise UsageError(
            f"No config for --model {model}: {str(error).splitlines()[0]}. Give a folder, a "
            "config.json, or the name of a Hugging Face model."
        ) from None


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
