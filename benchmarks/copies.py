"""Copies of scattered blocks, on the GPU if there is one. `kv-offload bench` runs the same."""

from pathlib import Path

import torch

from vllm_kv_offload_plugin.admin.bench import TYPICAL_MODELS
from vllm_kv_offload_plugin.handlers.benchmark import CopyBench

from .report import print_ratios


def run(folder: Path) -> None:
    devices = [torch.device("cpu"), *([torch.device("cuda", 0)] * torch.cuda.is_available())]
    for device in devices:
        for shape, groups in TYPICAL_MODELS.items():
            bench = CopyBench(groups, 512 << 20, device)
            for name, unit, ours, limit in bench.compare(rounds=9):
                title = f"Copies on {device.type}, {shape}, {name}"
                print_ratios(title, unit, {"limit": limit, "ours": ours})
            bench.close()
