"""A worker's place among the others, from vLLM's process groups and config."""

from collections.abc import Sequence
from functools import partial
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
    # With elastic experts, a new replica starts alone, and would wait for the others for ever.
    shares_experts = parallel.data_parallel_size > 1 and not parallel.enable_elastic_ep
    return Peers(
        *_rank_and_gather(),
        parallel.world_size,
        kv_cache_config.kv_tp_replicas,
        replicas,
        partial(_gather, [parallel_state.get_dp_group()] if shares_experts else []),
    )


def _gather(groups: Sequence[Any], value: Any) -> list[Any]:
    values = [value]
    for group in groups:
        if group.world_size > 1:
            parts: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
            values = [item for part in parts for item in part]
    return values


def _rank_and_gather() -> tuple[int, Any]:
    groups = [
        parallel_state.get_tp_group(),
        parallel_state.get_pcp_group(),
        parallel_state.get_pp_group(),
    ]
    rank = 0
    for group in reversed(groups):
        rank = rank * group.world_size + group.rank_in_group
    return rank, partial(_gather, groups)
