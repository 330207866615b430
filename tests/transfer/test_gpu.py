"""On a real GPU: `pytest -m gpu tests/transfer/test_gpu.py`. Needs torch and Triton, not vLLM."""

import pytest
import torch

from vllm_kv_offload_plugin.testing.handlers import (
    HandlerContract,
    large_pages,
    layers_outermost,
    wait_for,
)
from vllm_kv_offload_plugin.transfer import handler_class_for
from vllm_kv_offload_plugin.transfer.handler import Copy
from vllm_kv_offload_plugin.transfer.plain import TorchHandler

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

_LONG_KERNEL_CYCLES = 500_000_000


class OnGpu(HandlerContract):
    device = torch.device("cuda", 0)

    def test_store_waits_for_the_kernel_that_writes_its_block(self, open_bench):
        pages, pool, handler = open_bench(large_pages)
        torch.cuda._sleep(_LONG_KERNEL_CYCLES)
        for region in pages.regions[0]:
            region[3].fill_(9)
        handler.store(0, [Copy(0, [3], [5])])
        wait_for(handler)
        assert (pool.frames[5] == 9).all()

    @pytest.mark.parametrize("layout", [layers_outermost, large_pages])
    def test_load_waits_for_earlier_reads_and_zeroing(self, open_bench, layout):
        pages, pool, handler = open_bench(layout)
        block = pages.regions[0][0][3]
        before = block.clone()
        pool.frames[5] = 9
        torch.cuda._sleep(_LONG_KERNEL_CYCLES)
        read = block.clone()
        block.zero_()
        handler.load(0, [Copy(0, [3], [5])])
        wait_for(handler)
        assert read.equal(before)
        assert (block == 9).all()


class TestCudaHandler(OnGpu):
    @property
    def handler_class(self):
        return handler_class_for(self.device)


class TestTorchHandler(OnGpu):
    handler_class = TorchHandler
