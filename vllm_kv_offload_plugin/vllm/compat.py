"""All that differs between the supported versions of vLLM."""

from importlib.metadata import version
from typing import Any, NamedTuple

from ..config import ConfigError
from .protocols import Request

SUPPORTED = ("0.34", "0.35", "0.36")


def _installed_release() -> str:
    installed = version("vllm")
    release = ".".join(installed.split(".")[:2])
    if release not in SUPPORTED:
        raise ConfigError(
            f"vllm-kv-offload-plugin supports vLLM {SUPPORTED[0]} to {SUPPORTED[-1]}, but "
            f"{installed} is installed. Install 'vllm=={SUPPORTED[-1]}.*', or a plugin release "
            "that supports it."
        )
    return release


# Checked on import, before a name that another version lacks can raise something obscure.
RELEASE = _installed_release()


class GroupFacts(NamedTuple):
    manager_class: type
    block_size: int
    dcp_sharded: bool
    window_reach: int
    attention_chunk_size: int


def group_facts(group: Any) -> GroupFacts:
    if RELEASE != "0.34":
        chunk_size = getattr(group.manager_config.params, "attention_chunk_size", 0)
        return GroupFacts(
            group.manager_cls,
            group.block_size,
            group.dcp_sharded,
            group.sliding_window_reach,
            chunk_size,
        )
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    spec = group.kv_cache_spec
    layer_spec = next(iter(getattr(spec, "kv_cache_specs", {}).values()), spec)
    return GroupFacts(
        KVCacheSpecRegistry.get_manager_class(layer_spec, group.role) or type(layer_spec),
        spec.block_size,
        spec.dcp_sharded,
        getattr(layer_spec, "num_retained_tokens", 0),
        getattr(layer_spec, "attention_chunk_size", 0),
    )


def layer_specs(group: Any) -> dict[str, Any]:
    """The spec of each of a group's layers on this pipeline stage, in the layers' order."""
    holder = group.kv_cache_spec if RELEASE == "0.34" else group
    specs = getattr(holder, "kv_cache_specs", {})
    return {name: specs.get(name, holder) for name in group.layer_names}


def event_spec(group: Any) -> tuple[str, int | None]:
    """A group's kind and sliding window, as the device's own KV events give them."""
    if RELEASE != "0.34":
        from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

        config = group.manager_config
        own = group.distinct_specs if RELEASE == "0.35" else group.kv_cache_specs.values()
        kind = get_kv_cache_kind(config, own)
        return kind.value, getattr(config.params, "sliding_window", None)
    from vllm.v1 import kv_cache_interface as specs

    spec = group.kv_cache_spec
    return specs.get_kv_cache_spec_kind(spec).value, specs.get_kv_cache_spec_sliding_window(spec)


def mislabels_mamba_states(mamba_block: int, smallest_block: int) -> bool:
    """0.34 ends prefill steps on the smallest block, and may cache a mid-block state as whole."""
    return RELEASE == "0.34" and smallest_block < mamba_block


def holds_decode_state(manager: Any, request: Request, processed: int, tokens: int) -> bool:
    """Whether a Mamba table's block that ends at `tokens`, past the prompt, has that state."""
    if RELEASE == "0.34":
        # It keeps no earlier state, and with drafts the running one may be in another block.
        return processed == tokens and not manager.num_speculative_blocks
    index = manager._decode_resume_block_idx(
        request.request_id, processed, request.num_prompt_tokens
    )
    return bool(manager.keep_decode_resume_state and index == tokens // manager.block_size - 1)


def has_non_causal_prefill(group: Any) -> bool:
    """0.34 marks such layers in their specs. Later ones say it in the model's config instead."""
    return any(getattr(spec, "non_causal", False) for spec in layer_specs(group).values())
