"""Takes a case through vLLM's own start-up, as far as the tensors that a connector is given."""

from . import h100  # isort: skip

import copy
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.config import KVTransferConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import utils as loader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core import kv_cache_planning
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import WorkerBase

from .cases import RECIPES, RELEASE, Recipe
from .configs import CONFIGS

MEMORY = 16 << 30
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
    with set_current_vllm_config(config), h100.first_rank(recipe.tp):
        kv_cache_config, _ = _plan(config, recipe)
        # The runner adds KV-sharing layers to a copy, which the connector never sees.
        runners = copy.deepcopy(kv_cache_config)
        with (
            mock.patch.object(attn_utils, "get_num_ubatches", return_value=0),
            mock.patch.object(attn_utils, "get_attn_cg_support"),
        ):
            groups, _, sizes = attn_utils.init_attn_backend(runners, config, "meta")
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
    with set_current_vllm_config(config), h100.first_rank(recipe.tp):
        return config, _plan(config, recipe)[1]


def _configure(recipe: Recipe) -> VllmConfig:
    if recipe.release < RELEASE:
        raise LookupError(f"vLLM {RELEASE} lacks {recipe.model}. Use {recipe.release}.")
    model = Path(_MODELS.name, recipe.model)
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(CONFIGS[recipe.model]))
    transfer = copy.deepcopy(recipe.kv_transfer_config)
    if isinstance(transfer, dict):
        transfer = KVTransferConfig(**transfer)
    # A child process would inspect the model on the real platform.
    with (
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        mock.patch.object(registry._LazyRegisteredModel, "_get_module_hash", return_value=None),
    ):
        config = EngineArgs(
            model=str(model),
            served_model_name=recipe.model,
            skip_tokenizer_init=True,
            load_format="dummy",
            enforce_eager=True,
            max_model_len=32768,
            enable_prefix_caching=True,
            enable_extensible_kv_cache=False,
            num_gpu_blocks_override=recipe.num_blocks,
            tensor_parallel_size=recipe.tp,
            kv_cache_dtype=recipe.kv_dtype,
            block_size=recipe.block_size,
            attention_backend=recipe.backend,
            kv_transfer_config=transfer,
        ).create_engine_config()
    # Nemotron-NAS brings a config class of its own, which makes objects of these.
    if blocks := CONFIGS[recipe.model].get("block_configs"):
        config.model_config.hf_config.block_configs = json.loads(
            json.dumps(blocks), object_hook=lambda fields: SimpleNamespace(**fields)
        )
    return config


def _plan(config: VllmConfig, recipe: Recipe) -> tuple[KVCacheConfig, KVCacheConfig]:
    """Rank 0's plan and the scheduler's, from an executor whose ranks are all this one."""
    with (
        set_default_torch_dtype(config.model_config.dtype),
        # It serves only to reload weights, and takes a fifth of the time.
        mock.patch.object(loader, "record_metadata_for_reloading", lambda model: None),
    ):
        loader.initialize_model(config)
    current_platform.update_block_size_for_backend(config)
    executor = mock.Mock()
    ranks = range(recipe.tp)
    if RELEASE == "0.34":
        executor.get_kv_cache_specs = lambda: [attn_utils.get_kv_cache_spec(config) for _ in ranks]
    else:
        executor.get_kv_cache_layer_configs = lambda: [
            attn_utils.get_kv_cache_layer_configs(config) for _ in ranks
        ]
    worker = SimpleNamespace(vllm_config=config)
    executor.get_supported_kv_cache_layouts = lambda: [
        WorkerBase.get_supported_kv_cache_layouts(worker)
    ]
    executor.determine_available_memory = lambda: [MEMORY] * recipe.tp
    core = mock.Mock(model_executor=executor, vllm_config=config)
    variables = {"VLLM_KV_CACHE_LAYOUT": recipe.layout} if recipe.layout else {}
    with (
        mock.patch.dict("os.environ", variables),
        # So few blocks hold no request of the longest kind.
        mock.patch.object(kv_cache_planning, "_check_enough_kv_cache_memory"),
    ):
        schedulers = EngineCore._initialize_kv_caches(core, config)
    return executor.initialize_from_config.call_args.args[0][0], schedulers
