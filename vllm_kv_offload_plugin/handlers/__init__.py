"""Copies between the device's KV cache and the host pool. Needs torch, but not vLLM."""

from typing import TYPE_CHECKING

from .handler import TransferHandler

if TYPE_CHECKING:
    import torch


def handler_class_for(device: "torch.device") -> type[TransferHandler]:
    if device.type == "cpu":
        from .host import HostHandler

        return HostHandler
    if device.type == "cuda":
        from .cuda.handler import CudaHandler

        return CudaHandler
    from .plain import TorchHandler

    return TorchHandler
