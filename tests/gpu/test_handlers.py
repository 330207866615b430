"""The handler contract, and the order of copies beside the model's own work."""

import random
import threading

import pytest
import torch

from vllm_kv_offload_plugin.handlers.cuda.handler import CudaHandler
from vllm_kv_offload_plugin.handlers.handler import Copy
from vllm_kv_offload_plugin.handlers.plain import TorchHandler
from vllm_kv_offload_plugin.testing.handlers import (
    BLOCKS,
    HandlerContract,
    large_pages,
    layers_outermost,
    wait_for,
)

from .devices import IS_REAL, RealGpu

pytestmark = pytest.mark.gpu
SMALL_AND_LARGE = pytest.mark.parametrize("layout", [layers_outermost, large_pages])


def fill(pages, block, value):
    return lambda: [region[block].fill_(value) for region in pages.regions[0]]


@pytest.mark.usefixtures("gpu")
class OnGpu(HandlerContract):
    device = RealGpu.device if IS_REAL else torch.device("cpu")

    @SMALL_AND_LARGE
    def test_store_waits_for_the_kernel_that_writes_its_block(self, gpu, open_bench, layout):
        pages, pool, handler = open_bench(layout)
        gpu.keep_busy()
        gpu.enqueue(fill(pages, 3, 9))
        handler.store(0, [Copy(0, [3], [5])])
        wait_for(handler)
        assert (pool.frames[5] == 9).all()

    @SMALL_AND_LARGE
    def test_load_waits_for_earlier_reads_and_zeroing(self, gpu, open_bench, layout):
        pages, pool, handler = open_bench(layout)
        block = pages.regions[0][0][3]
        before, read = block.clone(), torch.empty_like(block)
        pool.frames[5] = 9
        gpu.keep_busy()
        gpu.enqueue(lambda: read.copy_(block))
        gpu.enqueue(block.zero_)
        handler.load(0, [Copy(0, [3], [5])])
        wait_for(handler)
        gpu.synchronize()
        assert read.equal(before)
        assert (block == 9).all()

    def test_load_within_a_step_lies_between_zeroing_and_the_forward_pass(self, gpu, open_bench):
        pages, pool, handler = open_bench(large_pages)
        block = pages.regions[0][-1][3]
        read = torch.zeros_like(block)
        pool.frames[5] = 9
        gpu.keep_busy()
        gpu.enqueue(block.zero_)
        seconds = handler.load_in_step([Copy(0, [3], [5])])
        gpu.enqueue(lambda: read.copy_(block))
        gpu.synchronize()
        assert (read == 9).all() and seconds() >= 0

    @SMALL_AND_LARGE
    def test_blocks_are_stored_zeroed_and_reloaded_under_a_graph(self, gpu, open_bench, layout):
        """Each round a graph writes half of the blocks, which move to the others through RAM."""
        pages, _, handler = open_bench(layout)
        half, rng = BLOCKS // 2, random.Random(0)
        values = torch.zeros(half, 1, dtype=torch.uint8, device=self.device)
        with gpu.capturing() as graph:
            gpu.enqueue(lambda: [region[:half].copy_(values) for region in pages.regions[0]])
        for number in range(10):
            written = [1 + number * half + block for block in range(half)]
            frames, targets = rng.sample(range(BLOCKS), half), rng.sample(range(half, BLOCKS), half)
            values.copy_(torch.tensor(written).view(-1, 1))
            gpu.keep_busy()
            graph.replay()
            handler.store(0, [Copy(0, range(half), frames)])
            assert wait_for(handler)[0].error is None
            gpu.keep_busy()
            gpu.enqueue(fill(pages, slice(None), 0))
            handler.load(1, [Copy(0, targets, frames)])
            assert wait_for(handler)[0].error is None
            gpu.synchronize()
            for region in pages.regions[0]:
                assert [row.unique().tolist() for row in region[targets]] == [[v] for v in written]
                assert not region[:half].any()

    @SMALL_AND_LARGE
    def test_copies_during_a_capture_leave_it_whole(self, gpu, open_bench, layout):
        pages, pool, handler = open_bench(layout)
        pool.frames[5] = 9
        may_copy, copy = threading.Event(), handler._copy
        handler._copy = lambda *args: may_copy.wait(30) and copy(*args)
        handler.load(0, [Copy(0, [3], [5])])
        handler.store(1, [Copy(0, [4], [6])])
        with gpu.capturing() as graph:
            gpu.enqueue(fill(pages, 7, 1))
            may_copy.set()
            results = wait_for(handler, 2)
        graph.replay()
        gpu.synchronize()
        assert [result.error for result in results] == [None, None]
        assert [pages.regions[0][0][block].unique().tolist() for block in (3, 7)] == [[9], [1]]


class TestCudaHandler(OnGpu):
    handler_class = CudaHandler

    def test_job_from_within_a_capture_is_refused(self, gpu, open_bench):
        pages, _, handler = open_bench(large_pages)
        with gpu.capturing():
            gpu.enqueue(fill(pages, 7, 1))
            with pytest.raises(RuntimeError, match="while a graph is being captured"):
                handler.store(0, [Copy(0, [3], [5])])

    @pytest.mark.skipif(not IS_REAL, reason="only a real GPU's kernels are compiled")
    def test_no_kernel_is_compiled_after_the_start(self, open_bench, monkeypatch):
        import triton

        _, _, handler = open_bench(layers_outermost)
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
        )
        for count in range(1, BLOCKS):
            handler.load(count, [Copy(0, range(count), range(count))])
            handler.store(-count, [Copy(0, [count], [count])])
            assert [result.error for result in wait_for(handler, 2)] == [None, None]
        assert compiled == []


class TestTorchHandler(OnGpu):
    __test__ = IS_REAL  # The simulated GPU is not behind torch's own copies.
    handler_class = TorchHandler
