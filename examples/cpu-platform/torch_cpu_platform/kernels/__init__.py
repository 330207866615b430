"""Plain-torch stand-ins for the `torch.ops._C` kernels of vLLM's CPU build."""

import torch

from . import attention, batch, experts, mamba, sampling  # noqa: F401  Each registers its kernels.
from .registry import KERNELS, kernel


@kernel
def init_cpu_memory_env(nodes):
    pass


def install() -> None:
    for name, function in KERNELS.items():
        setattr(torch.ops._C, name, function)
