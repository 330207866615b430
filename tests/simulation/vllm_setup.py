"""vLLM's own config objects for a scenario, on any supported version."""

import copy
import json
import tempfile
from functools import cache
from pathlib import Path

import torch
from vllm.config import KVEventsConfig, KVTransferConfig, ModelConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import (
    init_none_hash,
    resolve_cache_hit_alignment_tokens,
    resolve_kv_cache_block_sizes,
)

from vllm_kv_offload_plugin.vllm import compat
from vllm_kv_offload_plugin.vllm.registration import register

from .scenario import LOOKUP_TIMEOUT_S, MAX_MODEL_LEN, TRANSFER_TIMEOUT_S


class _Config(VllmConfig):
    """Lets these be set. vLLM derives them from a draft model, which would need weights."""

    num_speculative_tokens = num_scheduled_spec_tokens = 0
    num_lookahead_tokens = num_prefill_lookahead_tokens = 0


@cache
def _base_config():
    register()
    init_none_hash(sha256)
    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    with tempfile.TemporaryDirectory() as folder:
        config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **shape}
        Path(folder, "config.json").write_text(json.dumps(config))
        model = ModelConfig(folder, skip_tokenizer_init=True, max_model_len=MAX_MODEL_LEN)
        config = VllmConfig(model_config=model)
        assert not model.supports_multimodal_inputs  # Looked up while the folder exists.
    return config


def _changed(config, **values):
    config = copy.copy(config)
    vars(config).update(values)
    return config


def vllm_config(s, settings):
    base = _base_config()
    config = _changed(
        base,
        cache_config=_changed(
            base.cache_config,
            block_size=min(g.block for g in s.groups if g.kind != "ring"),
            enable_prefix_caching=s.prefix_caching,
            mamba_cache_mode="align" if s.has("mamba") and s.prefix_caching else "none",
            prefix_match_unit=s.match_unit,
            num_gpu_blocks=s.device_blocks,
        ),
        scheduler_config=_changed(
            base.scheduler_config,
            async_scheduling=s.async_scheduling,
            enable_chunked_prefill=True,
            max_num_batched_tokens=s.batch_tokens,
            max_num_scheduled_tokens=s.batch_tokens,
            max_num_seqs=s.max_running,
            max_num_inflight_kv_loads=s.inflight_loads,
            policy="priority" if s.priority else "fcfs",
            disable_hybrid_kv_cache_manager=False,
        ),
        parallel_config=_changed(
            base.parallel_config,
            tensor_parallel_size=s.tp,
            pipeline_parallel_size=s.pp,
            world_size=s.tp * s.pp,
        ),
        kv_events_config=KVEventsConfig(enable_kv_cache_events=s.events, publisher="null"),
        kv_transfer_config=_transfer_config(s, settings),
        num_speculative_tokens=s.drafts,
        num_scheduled_spec_tokens=s.drafts,
        num_lookahead_tokens=s.drafts * s.lookahead,
        num_prefill_lookahead_tokens=s.lookahead,
        num_hash_lookahead_tokens=s.lookahead,
    )
    config.__class__ = _Config
    return config


def _transfer_config(s, settings):
    def ours(**changes):
        extra = {
            "cpu_bytes_to_use": s.host_bytes,
            "lookup_timeout_s": LOOKUP_TIMEOUT_S,
            "probe_timeout_s": LOOKUP_TIMEOUT_S / 2,
            "tier_min_tokens": 0,
            "transfer_timeout_s": TRANSFER_TIMEOUT_S,
        }
        return {
            "kv_connector": "KVOffloadConnector",
            "kv_role": s.kv_role,
            "kv_connector_extra_config": extra | settings | s.settings | changes,
        }

    if s.multi is None:
        return KVTransferConfig(**ours())
    # The sibling is a second connector of ours, which hits on other things at other times.
    children = [ours(), ours(blocks_per_chunk=1, offload_prompt_only=True)]
    return KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role=s.kv_role,
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"connectors": children[:: 1 if s.multi == "first" else -1]},
    )


def layer_names(index, group, stage):
    return [f"group{index}.stage{stage}.layer{n}" for n in range(group.layers[stage])]


def kv_cache_config(s, config, stage):
    """Returns the stage's config, and the scheduler's block size."""
    build = _group_0_34 if compat.RELEASE == "0.34" else _group
    whole = [build(s, group, ["any"]) for group in s.groups]
    result = specs.KVCacheConfig(
        s.device_blocks,
        [],
        whole,
        prefix_cache_retention_interval=None if s.dense_retention else 0,
        kv_tp_replicas=s.equal_ranks,
    )
    if compat.RELEASE >= "0.36":
        result.needs_kv_cache_zeroing = result.has_mamba_layers
    block_size, result.hash_block_size = resolve_kv_cache_block_sizes(result, config)
    result.cache_hit_alignment_tokens = resolve_cache_hit_alignment_tokens(
        result, config, block_size, result.hash_block_size
    )
    if stage is not None:
        result = copy.copy(result)
        result.kv_cache_groups = [
            build(s, group, layer_names(index, group, stage))
            for index, group in enumerate(s.groups)
        ]
    return result, block_size


def _attention_shape(group):
    head = group.width * (2 if group.kind == "mla" else 1)  # MLA has no values.
    return {"block_size": group.block, "num_kv_heads": 1, "head_size": head, "dtype": torch.float32}


def _mamba_shape(s, group):
    block_size = group.block if s.prefix_caching else MAX_MODEL_LEN
    return {"block_size": block_size, "shapes": ((group.width,),), "dtypes": (torch.int64,)}


def checkpoints_in_table(s):
    """Later releases name a block for each in the step's output."""
    return s.checkpoints and compat.RELEASE == "0.35"


def _group(s, group, names):
    spec_class = specs.MLAAttentionSpec if group.kind == "mla" else specs.AttentionSpec
    spec = spec_class(**_attention_shape(group))
    if group.kind == "mamba":
        spec = specs.MambaSpec(**_mamba_shape(s, group))
        manager = managers.MambaManager.config(
            enable_prefix_caching=s.prefix_caching,
            num_speculative_blocks=s.drafts,
            num_prefill_checkpoint_blocks=int(s.checkpoints),
            prefill_checkpoint_alignment=1 if s.checkpoints else None,
        )
    elif group.kind == "window":
        manager = managers.SlidingWindowManager.config(sliding_window=group.span)
    elif group.kind == "drafter":
        manager = managers.DFlashSlidingWindowManager.config(
            sliding_window=group.span,
            num_speculative_tokens=s.drafts,
            max_in_flight_steps=s.pp + s.async_scheduling,
        )
    elif group.kind == "chunked":
        manager = managers.ChunkedLocalAttentionManager.config(attention_chunk_size=group.span)
    elif group.kind == "ring":
        manager = managers.CircularBufferManager.config()
    else:
        manager = managers.FullAttentionManager.config()
    layers = dict.fromkeys(names, spec)
    whole = {"unprojected_specs": (spec,)} if compat.RELEASE == "0.35" else {}
    return specs.KVCacheGroup(layers, manager, spec.block_size, **whole)


def _group_0_34(s, group, names):
    shape = _attention_shape(group)
    if group.kind == "mamba":
        spec = specs.MambaSpec(
            **_mamba_shape(s, group),
            mamba_cache_mode="align" if s.prefix_caching else "none",
            num_speculative_blocks=s.drafts,
        )
    elif group.kind == "window":
        spec = specs.SlidingWindowSpec(**shape, sliding_window=group.span)
    elif group.kind == "chunked":
        spec = specs.ChunkedLocalAttentionSpec(**shape, attention_chunk_size=group.span)
    else:
        classes = {"mla": specs.MLAAttentionSpec, "ring": specs.CircularBufferSpec}
        spec = classes.get(group.kind, specs.FullAttentionSpec)(**shape)
    return specs.KVCacheGroupSpec(names, spec)
