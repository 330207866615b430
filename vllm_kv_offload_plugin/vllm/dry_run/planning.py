"""Builds a model without memory, and has vLLM's engine core plan its KV cache."""

from . import h100  # isort: skip

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.config import VllmConfig, set_current_vllm_config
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

from .. import compat

MEMORY = 16 << 30


def configure(folder: Path, fields: dict[str, Any], **arguments: Any) -> VllmConfig:
    """`fields` are those of config.json, which is written to `folder`."""
    (folder / "config.json").write_text(json.dumps(fields))
    # A child process would inspect the model on the real platform.
    with (
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        mock.patch.object(registry._LazyRegisteredModel, "_get_module_hash", return_value=None),
    ):
        config = EngineArgs(
            model=str(folder),
            skip_tokenizer_init=True,
            load_format="dummy",
            enforce_eager=True,
            enable_prefix_caching=True,
            enable_extensible_kv_cache=False,
            **arguments,
        ).create_engine_config()
    # Nemotron-NAS brings a config class of its own, which makes objects of these.
    if blocks := fields.get("block_configs"):
        config.model_config.hf_config.block_configs = json.loads(
            json.dumps(blocks), object_hook=lambda fields: SimpleNamespace(**fields)
        )
    return config


@contextmanager
def as_first_rank(config: VllmConfig) -> Iterator[None]:
    with (
        set_current_vllm_config(config),
        h100.first_rank(config.parallel_config.tensor_parallel_size),
    ):
        yield


def plan(config: VllmConfig) -> tuple[KVCacheConfig, KVCacheConfig]:
    """Rank 0's plan and the scheduler's, from an executor whose ranks are all this one."""
    with (
        set_default_torch_dtype(config.model_config.dtype),
        # It serves only to reload weights, and takes a fifth of the time.
        mock.patch.object(loader, "record_metadata_for_reloading", lambda model: None),
    ):
        loader.initialize_model(config)
    current_platform.update_block_size_for_backend(config)
    ranks, worker = range(config.parallel_config.world_size), SimpleNamespace(vllm_config=config)
    executor = mock.Mock(
        get_supported_kv_cache_layouts=lambda: [WorkerBase.get_supported_kv_cache_layouts(worker)],
        determine_available_memory=lambda: [MEMORY for _ in ranks],
    )
    if compat.RELEASE == "0.34":
        executor.get_kv_cache_specs = lambda: [attn_utils.get_kv_cache_spec(config) for _ in ranks]
    else:
        executor.get_kv_cache_layer_configs = lambda: [
            attn_utils.get_kv_cache_layer_configs(config) for _ in ranks
        ]
    core = mock.Mock(model_executor=executor, vllm_config=config)
    # The memory is made up, and may hold no request of the longest kind.
    with mock.patch.object(kv_cache_planning, "_check_enough_kv_cache_memory"):
        schedulers = EngineCore._initialize_kv_caches(core, config)
    return executor.initialize_from_config.call_args.args[0][0], schedulers
