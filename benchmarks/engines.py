"""Real engines for benchmarks. Each has a process of its own, so that they can take turns."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.engine.harness import engine, transfer_config

BLOCK_TOKENS = 32
_HEAD_SIZE = 32
ONE_LAYER_BLOCK_BYTES = 2 * BLOCK_TOKENS * _HEAD_SIZE * 4  # Keys and values, in float32.
BUILT_IN = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}


def use_cpu_platform() -> None:
    os.environ.update(TORCH_CPU_PLATFORM="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def built_in(**settings: Any) -> dict[str, Any]:
    """The config of vLLM's own connector."""
    name = "HostTieringSpec" if "secondary_tiers" in settings else "HostCPUSpec"
    spec = {"spec_module_path": "torch_cpu_platform.builtin_specs", "spec_name": name}
    return transfer_config(**spec, **settings) | BUILT_IN


def lazy(**settings: Any) -> dict[str, Any]:
    """The config of vLLM's other connector. It moves no bytes here, so its tokens are wrong."""
    where = {"kv_connector": "WithoutCopies", "kv_connector_module_path": "benchmarks.lazy"}
    return transfer_config(**{"lazy_offload": True} | settings) | BUILT_IN | where


def both(**settings: Any) -> dict[str, dict[str, Any]]:
    return {"vLLM": built_in(**settings), "ours": transfer_config(**settings)}


def one_layer_model(folder: Path) -> Path:
    import transformers
    from torch_cpu_platform.tiny_models import SHAPE

    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": _HEAD_SIZE}
    shape = SHAPE | one_head | {"num_hidden_layers": 1, "intermediate_size": _HEAD_SIZE}
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape))
    model.save_pretrained(folder / "one-layer")
    return folder / "one-layer"


def switch_attention_off() -> None:
    """In this process. On long prompts it would take nearly all of the time."""
    import torch

    def no_attention(*args: Any, **kwargs: Any) -> None:
        (kwargs.get("output") if "output" in kwargs else args[3]).zero_()

    torch.ops._C.cpu_attention_with_kv_cache = no_attention


def _serve(pipe: Any, model: Path | str, config: Any, args: dict[str, Any]) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with engine(model, config, **args) as running:
        while call := pipe.recv():
            function, arguments = call
            pipe.send(function(running, *arguments))


@contextmanager
def engine_process(model: Path | str, config: Any, **args: Any) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *arguments)`, which runs `function(engine, *arguments)` there."""
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=_serve, args=(far_end, model, config, args))
    process.start()
    far_end.close()

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        pipe.send((function, arguments))
        return pipe.recv()

    try:
        yield call
        pipe.send(None)
        process.join(30)
    finally:
        process.kill()
