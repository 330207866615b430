"""Linux puts a page on the NUMA node of the CPU that first writes it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def cpus_near(device: torch.device) -> frozenset[int]:
    """The CPUs of the device's node that this process may use, or all that it may use."""
    allowed = frozenset(os.sched_getaffinity(0))
    if device.type != "cuda":
        return allowed
    gpu: Any = torch.cuda.get_device_properties(device)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    near: set[int] = set()
    with suppress(OSError, ValueError):  # A container or a virtual machine may not say.
        for stretch in (_PCI_DEVICES / address / "local_cpulist").read_text().split(","):
            first, _, last = stretch.partition("-")
            near.update(range(int(first), int(last or first) + 1))
    return allowed & near or allowed
