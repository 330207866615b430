"""Makes vLLM believe in an H100. Import it before vLLM, in a process of its own.

This patches vLLM's internals. Where a release moves one, the dry run fails, and says so.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

assert "vllm" not in sys.modules, "vLLM has chosen its platform already"

os.environ.pop("TORCH_CPU_PLATFORM", None)
os.environ.pop("VLLM_KV_CACHE_LAYOUT", None)
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

# These link to the driver. Whether they import decides which backends vLLM may choose.
for _name in (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "_deepselect_C",
    "_flashkda_C",
    "_flashmla_C",
    "_flashmla_extension_C",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
):
    sys.modules[f"vllm.{_name}"] = ModuleType(_name)
# Gemma and TP import compiler passes even when eager, and those look up CUDA operators.
sys.modules["vllm.compilation.passes.fusion.allreduce_rms_fusion"] = mock.Mock(
    FI_ALLREDUCE_FUSION_MAX_SIZE_MB={}
)
sys.modules["vllm.compilation.passes.pass_manager"] = mock.Mock()
# What layers look up in them while they are being built.
for _name in (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "fatrelu_and_mul",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "relu_squared",
    "silu_and_mul",
    "silu_and_mul_with_clamp",
    "situ_and_mul",
):
    setattr(torch.ops._C, _name, lambda *args: True)
vars(torch.ops._flashkda_C)["get_workspace_size"] = lambda *sizes: 1

_PROPERTIES: Any = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    is_integrated=False,
)
torch.cuda.get_device_properties = lambda device=None: _PROPERTIES
torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0

import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402


class H100(NonNvmlCudaPlatform):
    @classmethod
    def device_count(cls) -> int:
        return 64

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False


vllm.platforms._current_platform = vllm.platforms.current_platform = H100()


class _CudaIsMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        device = kwargs.get("device")
        if isinstance(device, int) or str(device).startswith("cuda"):
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


@contextmanager
def first_rank(tp: int) -> Iterator[None]:
    """Be rank 0 of `tp`, with no other process, and with tensors that have no memory."""
    from vllm.distributed import parallel_state
    from vllm.v1.worker import workspace

    def group(size: int) -> mock.Mock:
        return mock.Mock(
            world_size=size,
            rank=0,
            rank_in_group=0,
            is_first_rank=True,
            is_last_rank=True,
            device_communicator=None,
            **{"device_group.size.return_value": size, "device_group.rank.return_value": 0},
        )

    groups = {name: group(tp) for name in ("_WORLD", "_TP", "_EP")}
    groups |= {name: group(1) for name in ("_PP", "_DP", "_DCP", "_PCP")}
    with (
        mock.patch.multiple(parallel_state, **groups),
        mock.patch("vllm.v1.attention.ops.shardq.direct_cp_enabled", return_value=False),
        mock.patch.object(workspace, "_manager", workspace.WorkspaceManager(torch.device("meta"))),
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock),
        torch.device("meta"),
        _CudaIsMeta(),
    ):
        yield
