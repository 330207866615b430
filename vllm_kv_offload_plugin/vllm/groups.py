"""vLLM's KV groups, translated into our own types."""

import math
from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..cache.budget import chosen_chunk_tokens
from ..cache.groups import Kind, KVGroup, KVLayout
from ..config import ConfigError, Settings
from ..observe.events import GroupLabel
from . import compat
from .model import Model
from .reuse import why_model_forbids_reuse

# By exact name: an unknown subclass may keep other blocks than its base does.
_KINDS = {
    "FullAttentionManager": Kind.FULL,
    "SinkFullAttentionManager": Kind.FULL,
    "RSWAManager": Kind.FULL,
    "SlidingWindowManager": Kind.SLIDING_WINDOW,
    "DFlashSlidingWindowManager": Kind.SLIDING_WINDOW,
    "ChunkedLocalAttentionManager": Kind.CHUNKED_LOCAL,
    "MambaManager": Kind.MAMBA,
}


def describe_model(
    vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, settings: Settings
) -> Model:
    _refuse_unsupported(vllm_config, kv_cache_config)
    dcp = vllm_config.parallel_config.decode_context_parallel_size
    facts = [compat.group_facts(group) for group in kv_cache_config.kv_cache_groups]
    block_tokens = [f.block_size * (dcp if f.dcp_sharded else 1) for f in facts]
    group_ids = tuple(kv_cache_config.prefix_cacheable_group_ids)
    groups = tuple(
        KVGroup(
            index,
            _kind(group_id, facts[group_id].manager_class),
            block_tokens[group_id],
            facts[group_id].window_reach or facts[group_id].attention_chunk_size,
            facts[group_id].manager_class.__name__ == "DFlashSlidingWindowManager",
        )
        for index, group_id in enumerate(group_ids)
    )
    # vLLM aligns its own hits to the blocks of all groups, cacheable or not.
    chunk_tokens = math.lcm(*block_tokens, chosen_chunk_tokens(groups, settings))
    # The KV of this kind's answers depends on where the prompt ended, which no hash covers.
    has_gap = any(facts[group_id].manager_class is managers.RSWAManager for group_id in group_ids)
    finest_stop = min(
        [kv_cache_config.cache_hit_alignment_tokens, *(g.block_tokens for g in groups)]
    )
    has_events = bool((events := vllm_config.kv_events_config) and events.enable_kv_cache_events)
    return Model(
        KVLayout(groups, chunk_tokens),
        group_ids,
        tuple(tuple(kv_cache_config.kv_cache_groups[i].layer_names) for i in group_ids),
        tuple(
            GroupLabel(i, *compat.event_spec(kv_cache_config.kv_cache_groups[i]))
            for i in group_ids
            if has_events
        ),
        kv_cache_config.hash_block_size,
        vllm_config.model_config.max_model_len,
        finest_stop if _has_mamba(groups) else 0,
        any(
            g.kind is Kind.MAMBA and g.block_tokens > kv_cache_config.cache_hit_alignment_tokens
            for g in groups
        ),
        _has_tails(kv_cache_config, groups, chunk_tokens),
        settings.offload_prompt_only or has_gap,
        has_gap,
        _has_mamba(groups)
        and vllm_config.num_speculative_tokens > 0
        and vllm_config.parallel_config.pipeline_parallel_size > 1,
        1 + vllm_config.num_speculative_tokens,
        vllm_config.scheduler_config.policy == "priority",
        _may_load_in_step(vllm_config, kv_cache_config, groups),
        _idle_reason(vllm_config, groups, chunk_tokens),
    )


def _refuse_unsupported(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
    parallel = vllm_config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise ConfigError(
            "KV offloading needs one scheduler for all ranks, but the external launcher runs one "
            "in each. Use --distributed-executor-backend mp or ray."
        )
    if kv_cache_config.hisparse_host_num_blocks is not None:
        raise ConfigError(
            "KV offloading can't serve HiSparse's KV groups, which live in host memory already. "
            "Turn off HiSparse, or remove this connector."
        )


def _kind(group_id: int, manager_class: type) -> Kind:
    name = manager_class.__name__
    if name not in _KINDS:
        raise ConfigError(
            f"KV offloading can't serve KV group {group_id}, whose kind is {name}. It serves "
            f"{', '.join(kind.value for kind in Kind)}. Run this model without the connector."
        )
    return _KINDS[name]


def _has_mamba(groups: Sequence[KVGroup]) -> bool:
    return any(group.kind is Kind.MAMBA for group in groups)


def _has_tails(
    kv_cache_config: KVCacheConfig, groups: Sequence[KVGroup], chunk_tokens: int
) -> bool:
    sparse = {(group.kind, group.block_tokens) for group in groups if group.is_sparse}
    is_fine = kv_cache_config.cache_hit_alignment_tokens < chunk_tokens
    return is_fine and sparse == {(Kind.MAMBA, chunk_tokens)}


def _may_load_in_step(
    vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, groups: Sequence[KVGroup]
) -> bool:
    return not (
        # vLLM copies Mamba states and partly shared blocks before a connector's first hook.
        _has_mamba(groups)
        or any(kv_cache_config.cache_hit_alignment_tokens < g.block_tokens for g in groups)
        # With these, vLLM may shorten the hit, or back other blocks than those that we load.
        or vllm_config.aux_output_config.enabled
        or any(group.is_drafter for group in groups)
    )


def _idle_reason(
    vllm_config: VllmConfig, groups: Sequence[KVGroup], chunk_tokens: int
) -> str | None:
    if not groups:
        return "this model has no KV cache that a prefix can be resumed from"
    if _has_mamba(groups) and not vllm_config.cache_config.enable_prefix_caching:
        return "vLLM keeps no Mamba state to store unless --enable-prefix-caching is on"
    if reason := why_model_forbids_reuse(vllm_config):
        return reason
    smallest = min(group.block_tokens for group in groups)
    for group in groups:
        if group.kind is Kind.MAMBA and compat.mislabels_mamba_states(group.block_tokens, smallest):
            raise ConfigError(
                f"KV offloading can't serve this Mamba hybrid on vLLM {compat.RELEASE}, which may "
                "cache a wrong state when another group has smaller blocks. Upgrade vLLM."
            )
    if chunk_tokens >= (max_len := vllm_config.model_config.max_model_len):
        raise ConfigError(
            f"A chunk of {chunk_tokens} tokens fits in no request of at most {max_len}, so nothing "
            "could be loaded. Lower blocks_per_chunk or block_size, or raise --max-model-len."
        )
    return None
