"""Takes a case through vLLM's own start-up, as far as the tensors that a connector is given."""

from vllm_kv_offload_plugin.vllm.dry_run import planning  # isort: skip

import copy
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu import attn_utils

from .cases import RECIPES, RELEASE, Recipe
from .configs import CONFIGS
from .extensible import extend

_MODELS = tempfile.TemporaryDirectory()


def build(case: Any, device: str = "meta") -> tuple[VllmConfig, KVCacheConfig, dict[str, Any]]:
    """What rank 0's connector is built with, and what its `register_kv_caches` gets.

    `case` is one of `fixture.CASES`, or a `Recipe`. Raises LookupError if this vLLM has dropped
    the model.
    """
    return start(case if isinstance(case, Recipe) else RECIPES[case.name], device)[:3]


def start(recipe: Recipe, device: str = "meta") -> tuple[VllmConfig, KVCacheConfig, dict, list]:
    """As `build`, and each KV group's attention groups too."""
    config = _configure(recipe)
    with planning.as_first_rank(config):
        kv_cache_config, _ = _plan(config, recipe)
        # The runner adds KV-sharing layers to a copy, which the connector never sees.
        runners = copy.deepcopy(kv_cache_config)
        with (
            mock.patch.object(attn_utils, "get_num_ubatches", return_value=0),
            mock.patch.object(attn_utils, "get_attn_cg_support"),
        ):
            groups, _, sizes = attn_utils.init_attn_backend(runners, config, "meta")
        if recipe.is_extensible:
            return config, *extend(config, kv_cache_config, runners, groups, sizes), groups
        kv_caches = attn_utils.init_kv_cache(
            config.compilation_config.static_forward_context,
            runners,
            torch.device(device),
            sizes,
            config,
            attn_groups=[g for group in groups for g in group],
        )
    return config, kv_cache_config, kv_caches, groups


def for_scheduler(recipe: Recipe) -> tuple[VllmConfig, KVCacheConfig]:
    config = _configure(recipe)
    with planning.as_first_rank(config):
        return config, _plan(config, recipe)[1]


def _configure(recipe: Recipe) -> VllmConfig:
    if recipe.release == "0.34" != RELEASE:
        raise LookupError(f"vLLM {RELEASE} lacks {recipe.model}. Use {recipe.release}.")
    model = Path(_MODELS.name, recipe.model)
    model.mkdir(exist_ok=True)
    transfer = copy.deepcopy(recipe.kv_transfer_config)
    return planning.configure(
        model,
        CONFIGS[recipe.model],
        served_model_name=recipe.model,
        max_model_len=32768,
        num_gpu_blocks_override=recipe.num_blocks,
        tensor_parallel_size=recipe.tp,
        kv_cache_dtype=recipe.kv_dtype,
        block_size=recipe.block_size,
        attention_backend=recipe.backend,
        kv_transfer_config=KVTransferConfig(**transfer) if isinstance(transfer, dict) else transfer,
        **dict(recipe.more),
    )


def _plan(config: VllmConfig, recipe: Recipe) -> tuple[KVCacheConfig, KVCacheConfig]:
    variables = {"VLLM_KV_CACHE_LAYOUT": recipe.layout} if recipe.layout else {}
    with mock.patch.dict("os.environ", variables):
        return planning.plan(config)
