"""Copies between the device's KV cache and the host pool. Needs torch, but not vLLM."""

import torch

from .handler import TransferHandler
from .plain import TorchHandler


def handler_class_for(device: torch.device) -> type[TransferHandler]:
    if device.type == "cpu":
        from .host import HostHandler

        return HostHandler
    if device.type == "cuda":
        from .cuda import CudaHandler

        return CudaHandler
    return TorchHandler
