"""A worker's place among the others, from vLLM's process groups and config."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..worker.ranks import Peers


def find_peers(config: VllmConfig, kv_cache_config: KVCacheConfig) -> Peers:
    parallel = config.parallel_config
    # vLLM tells a dense model's replicas that they are alone, but leaves them their rank.
    replicas = max(parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
    return Peers(*_rank_and_gather(), parallel.world_size, kv_cache_config.kv_tp_replicas, replicas)


def _rank_and_gather() -> tuple[int, Any]:
    groups = [
        parallel_state.get_tp_group(),
        parallel_state.get_pcp_group(),
        parallel_state.get_pp_group(),
    ]

    def gather(value: Any) -> list[Any]:
        values = [value]
        for group in groups:
            if group.world_size > 1:
                parts: list[Any] = [None] * group.world_size
                torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
                values = [item for part in parts for item in part]
        return values

    rank = 0
    for group in reversed(groups):
        rank = rank * group.world_size + group.rank_in_group
    return rank, gather
