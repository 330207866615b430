"""With `async_init`, a worker may have to change its handler while the engine serves."""

import pytest
import torch

from vllm_kv_offload_plugin import OffloadingSpec
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.config import Settings
from vllm_kv_offload_plugin.handlers import pool
from vllm_kv_offload_plugin.handlers.plain import TorchHandler
from vllm_kv_offload_plugin.handlers.proof import ProofError
from vllm_kv_offload_plugin.messages import POOL_JOB, MediaSettings
from vllm_kv_offload_plugin.testing.handlers import large_pages, make_cache
from vllm_kv_offload_plugin.worker.ranks import Peers
from vllm_kv_offload_plugin.worker.startup import Sources, start_worker

from ..servers import wait_until


@pytest.fixture
def start(mocker):
    mocker.patch.multiple(pool, DEFERRED_SPAN_BYTES=1 << 20, _START_BYTES=1)
    settings = Settings(cpu_bytes_to_use=8 << 20, async_init=True, weights_are_fixed=True)
    spec = OffloadingSpec(settings, KVLayout((KVGroup(0, Kind.FULL, 16),), 16))
    pages, _ = make_cache(large_pages, torch.device("cpu"))
    alone = Peers(0, lambda value: [value], 1, 1, 1, lambda value: [value])
    sources = Sources(lambda: None, None, MediaSettings(), list, 0)
    return lambda: start_worker(spec, pages, alone, None, sources, lambda: 0)[0]


def test_handler_that_may_take_over_is_proven_at_start(start, mocker):
    mocker.patch.object(TorchHandler, "_load_batch")
    with pytest.raises(ProofError, match="TorchHandler changed a block"):
        start()


@pytest.mark.parametrize("call", ["os.sched_setaffinity", f"{pool.__name__}.HostPool.populate"])
def test_pinning_ends_whatever_fails(start, mocker, logged, call):
    worker, reports = start(), []
    mocker.patch(call, side_effect=OSError("no such CPU"))
    worker.start_pinning()

    def has_reported():
        reports.append(worker.take_reports())
        return reports[-1]

    wait_until(has_reported, 30)
    worker.shutdown()
    assert [report.job_id for report in reports[-1].reports] == [POOL_JOB]
    assert logged == ["Using slower, plain torch copies for KV: no such CPU."]
