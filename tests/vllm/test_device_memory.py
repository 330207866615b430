"""Page tables for the pool, on a GPU that vLLM's extensible KV cache has filled."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.vllm.device_memory import check_page_tables

GIB = 1 << 30
TOTAL, CONTEXT, WEIGHTS, TRANSIENT = 80 * GIB, GIB // 2, 16 * GIB, 2 * GIB


class Runner:
    """Its KV cache has the size that vLLM gives it."""

    def __init__(self, mocker, utilization):
        free = TOTAL - CONTEXT - WEIGHTS
        size = measure_kv_cache_bytes(
            init_free_memory=TOTAL - CONTEXT,
            free_memory=free,
            committed_bytes=0,
            requested_memory=int(TOTAL * utilization),
            transient_peak_bytes=TRANSIENT,
        )
        self.extensible_kv_cache = SimpleNamespace(
            buffer=SimpleNamespace(device=torch.device("cuda", 0)),
            physical_bytes=size,
            reserved_headroom_bytes=TRANSIENT,
            torch_reserve_growth_bytes=0,
        )
        mocker.patch.object(torch.cuda, "mem_get_info", return_value=(free - size, TOTAL))
        mocker.patch.object(torch.cuda, "memory_reserved", return_value=WEIGHTS)

    def get_model(self):
        """It marks a model runner."""

    def refusal(self, pool_bytes):
        try:
            check_page_tables(pool_bytes)
        except ConfigError as error:
            return str(error)
        return None


def test_pool_of_up_to_128_gib_needs_no_setting(mocker):
    assert Runner(mocker, 1.0).refusal(128 * GIB) is None


@pytest.mark.parametrize(("pool_gib", "fix"), [(200, 0.97), (1024, 0.95)])
def test_larger_pool_is_refused_with_a_setting_that_lets_it_start(mocker, pool_gib, fix):
    assert f"--gpu-memory-utilization {fix}," in Runner(mocker, 1.0).refusal(pool_gib * GIB)
    assert Runner(mocker, fix + 0.01).refusal(pool_gib * GIB)
    assert Runner(mocker, fix).refusal(pool_gib * GIB) is None


def test_plain_kv_cache_leaves_enough(mocker):
    runner = Runner(mocker, 1.0)
    runner.extensible_kv_cache = None
    assert runner.refusal(1024 * GIB) is None
