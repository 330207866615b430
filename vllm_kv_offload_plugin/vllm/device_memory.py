"""Checks that the GPU has memory left for the page tables of a pinned pool.

vLLM's extensible KV cache takes all the memory that vLLM itself does not need, before there is a
connector to ask.
"""

import math
from typing import Any

import torch

from ..config import ConfigError
from ..sizes import format_size
from . import internals

# An entry of 8 bytes for each page of 4 KiB. Larger pages can only cost less.
_PINNED_BYTES_PER_TABLE_BYTE = 512
# Of the 512 MiB that vLLM keeps free for allocations outside torch, it has seen a third used.
_SPARE_BYTES = 256 << 20


def check_page_tables(pool_bytes: int) -> None:
    """Call it while the KV caches are being registered, and before the pool is pinned."""
    cache = getattr(internals.find_model_runner(), "extensible_kv_cache", None)
    tables = pool_bytes // _PINNED_BYTES_PER_TABLE_BYTE
    if cache is None or cache.buffer.device.type != "cuda" or tables <= _SPARE_BYTES:
        return
    device = cache.buffer.device
    free, total = torch.cuda.mem_get_info(device)
    spare = _SPARE_BYTES + _unneeded_bytes(cache, free)
    if tables > spare:
        transient = max(cache.reserved_headroom_bytes, cache.torch_reserve_growth_bytes)
        used = torch.cuda.memory_reserved(device) + cache.physical_bytes + transient
        utilization = math.floor(100 * (used - tables + spare) / total) / 100
        raise ConfigError(
            f"Pinning this worker's {format_size(pool_bytes)} of cpu_bytes_to_use may take "
            f"{format_size(tables)} of GPU memory for page tables, but vLLM's KV cache has left "
            f"{format_size(spare)}. Set --gpu-memory-utilization {utilization}, or lower "
            "cpu_bytes_to_use."
        )


def _unneeded_bytes(cache: Any, free: int) -> int:
    """What the KV cache could have taken too, had --gpu-memory-utilization let it."""
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    return int(
        measure_kv_cache_bytes(
            init_free_memory=free,
            free_memory=free,
            requested_memory=free,
            committed_bytes=0,
            transient_peak_bytes=cache.reserved_headroom_bytes,
            torch_reserve_growth_bytes=cache.torch_reserve_growth_bytes,
        )
    )
