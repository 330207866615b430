"""Where vLLM would not reuse a prefix, neither do we.

vLLM shows its decision by switching its prefix cache off. An operator may do the same and still
want offloading, so the decision is made again here, for a config that has the cache on.
"""

import copy
from contextlib import suppress

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from . import compat

# vLLM's layers switch the prefix cache off for these, in the workers' own copies of the config.
_NOT_BATCH_INVARIANT_ON_A_HIT = {"FLASHINFER", "TRITON_MLA"}


def why_model_forbids_reuse(config: VllmConfig) -> str | None:
    model, is_on = config.model_config, config.cache_config.enable_prefix_caching
    if model.pooler_config and not model.is_prefix_caching_supported:
        return "this model's pooling needs every token of a prompt to be computed"
    if is_on:
        return None
    is_mla_on_cpu = model.use_mla and config.device_config.device_type == "cpu"
    if not model.is_prefix_caching_supported or is_mla_on_cpu or _model_switches_it_off(config):
        return "vLLM reuses no prefix for this model"
    return None


def _model_switches_it_off(config: VllmConfig) -> bool:
    try:
        return not _stays_on(config, is_on=True)
    except Exception:
        with suppress(Exception):  # If this fails too, the prefix cache was not the cause.
            return not _stays_on(config, is_on=False)
        return False


def _stays_on(config: VllmConfig, *, is_on: bool) -> bool:
    """Run the model's own checks of its config again, on a copy."""
    trial = copy.copy(config)
    # One level deep only: in a worker, the compilation config holds the model's layers.
    vars(trial).update({name: copy.copy(part) for name, part in vars(config).items()})
    trial.model_config = copy.deepcopy(config.model_config)
    trial.model_config.config_updated = False
    trial.cache_config.enable_prefix_caching = is_on
    trial.try_verify_and_update_config()
    return bool(trial.cache_config.enable_prefix_caching)


def why_layers_forbid_reuse(config: VllmConfig, kv_cache_config: KVCacheConfig) -> str | None:
    """In a worker, for the layers of its own pipeline stage."""
    if any(map(compat.has_non_causal_prefill, kv_cache_config.kv_cache_groups)):
        return "a token's KV in this model depends on the tokens that follow it"
    for layer in config.compilation_config.static_forward_context.values():
        if envs.VLLM_BATCH_INVARIANT and hasattr(layer, "attn_backend"):
            name = layer.attn_backend.get_name()
            if name in _NOT_BATCH_INVARIANT_ON_A_HIT:
                return f"with VLLM_BATCH_INVARIANT, vLLM reuses no prefix on the {name} backend"
    return None
