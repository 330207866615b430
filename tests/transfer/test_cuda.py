"""The CUDA handler's real code, against a simulated driver."""

import re
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_kv_offload_plugin.testing import handlers as contract
from vllm_kv_offload_plugin.testing.handlers import (
    large_pages,
    layers_outermost,
    make_cache,
    wait_for,
)
from vllm_kv_offload_plugin.transfer import benchmark, cuda, cuda_driver, gather_kernel
from vllm_kv_offload_plugin.transfer import pool as host_pool
from vllm_kv_offload_plugin.transfer.background import BackgroundPinning
from vllm_kv_offload_plugin.transfer.cuda import CudaHandler
from vllm_kv_offload_plugin.transfer.handler import Copy
from vllm_kv_offload_plugin.transfer.plain import TorchHandler
from vllm_kv_offload_plugin.transfer.proof import open_proven_handler

from ..servers import wait_until
from .simulated_driver import SimulatedDriver

CPU = torch.device("cpu")


@pytest.fixture
def gpu(mocker):
    simulated = SimulatedDriver(mocker)
    mocker.patch.multiple(cuda, _TRIAL_PIECES=2, _TRIAL_ROUNDS=1)  # The interpreter is slow.
    yield simulated
    assert simulated.violations == []
    assert simulated.pinned == {}


@pytest.mark.usefixtures("gpu")
class TestCudaHandler(contract.HandlerContract):
    handler_class = CudaHandler

    def test_store_waits_for_the_kernel_that_writes_its_block(self, open_bench, gpu):
        pages, pool, handler = open_bench(large_pages)
        gpu.compute.enqueue(lambda: [region[3].fill_(9) for region in pages.regions[0]])
        handler.store(0, [Copy(0, [3], [5])])
        wait_for(handler)
        assert (pool.frames[5] == 9).all()

    @pytest.mark.parametrize("layout", [layers_outermost, large_pages])
    def test_load_waits_for_earlier_reads_and_zeroing(self, open_bench, gpu, layout):
        pages, pool, handler = open_bench(layout)
        block = pages.regions[0][0][3]
        before, read = block.clone(), []
        pool.frames[5] = 9
        gpu.compute.enqueue(lambda: read.append(block.clone()))
        gpu.compute.enqueue(block.zero_)
        handler.load(0, [Copy(0, [3], [5])])
        wait_for(handler)
        gpu.run_until(lambda: not gpu.compute.queue)
        assert read[0].equal(before)
        assert (block == 9).all()

    def test_a_job_is_one_batch_of_merged_neighbours(self, open_bench, gpu):
        _, _, handler = open_bench(contract.blocks_outermost)
        gpu.batches.clear()
        handler.store(0, [Copy(0, [1, 2, 3, 7], [4, 5, 6, 7]), Copy(0, [8], [8])])
        wait_for(handler)
        assert gpu.batches == [2]

    @pytest.mark.parametrize(
        ("layout", "batch_piece_s", "batches", "launches"),
        [
            (layers_outermost, 1e-7, [], [6]),
            (large_pages, 1e-7, [4], []),
            (layers_outermost, 0, [6], []),
            (large_pages, 1e-5, [], [4]),
        ],
    )
    def test_loads_take_the_way_that_was_faster_at_start(
        self, open_bench, gpu, layout, batch_piece_s, batches, launches
    ):
        gpu.batch_piece_s = batch_piece_s
        _, _, handler = open_bench(layout)
        gpu.batches, gpu.launches = [], []
        handler.load(0, [Copy(0, [1, 5], [0, 2])])
        wait_for(handler)
        assert (gpu.batches, gpu.launches) == (batches, launches)

    def test_batch_call_serves_when_the_kernel_cannot(self, open_bench, gpu, mocker, logged):
        mocker.patch.object(gather_kernel, "launch", side_effect=RuntimeError("no C compiler"))
        _, _, handler = open_bench(layers_outermost)
        handler.load(0, [Copy(0, [1, 5], [0, 2])])
        assert (wait_for(handler)[0].error, gpu.batches) == (None, [6])
        assert "no C compiler" in logged[0]

    def test_pool_is_pinned_at_its_size_and_no_copy_spans_two_ranges(self, open_bench, gpu, mocker):
        mocker.patch.object(host_pool, "SPAN_BYTES", 1)
        _, pool, handler = open_bench(contract.blocks_outermost)
        gpu.batches.clear()
        handler.store(0, [Copy(0, range(12), range(12))])
        wait_for(handler)
        assert sum(gpu.pinned.values()) == pool.size
        assert gpu.batches == [len(gpu.pinned)] == [2]

    def test_failed_batch_is_reported_only_when_its_copies_have_stopped(self, open_bench, gpu):
        _, _, handler = open_bench(large_pages)
        gpu.batch_status = 1
        handler.load(0, [Copy(0, [1], [1])])
        assert (
            "cuMemcpyBatchAsync failed with CUDA_ERROR_INVALID_VALUE" in wait_for(handler)[0].error
        )
        assert not any(stream.queue for stream in gpu.streams.values())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"has_batch_call": False}, "no cuMemcpyBatchAsync"),
        ({"pin_limit": 200_000}, "pinning 1.5 MiB of host memory failed.*OUT_OF_MEMORY.*ulimit -l"),
        ({"batch_status": 801}, "CUDA_ERROR_NOT_SUPPORTED"),
    ],
)
def test_falls_back_to_torch_and_names_the_cause(gpu, logged, mocker, fault, cause):
    mocker.patch.object(host_pool, "SPAN_BYTES", 1)
    vars(gpu).update(fault)
    handler = open_proven_handler(CudaHandler, *make_cache(large_pages, CPU))
    handler.shutdown()
    assert type(handler) is TorchHandler
    assert re.search(cause, logged[0])


@pytest.mark.parametrize("fits", [True, False])
def test_deferred_spans_are_pinned_in_the_background(gpu, mocker, fits):
    mocker.patch.object(host_pool, "DEFERRED_SPAN_BYTES", 1)
    pages, small = make_cache(large_pages, CPU)
    pool = host_pool.HostPool(12, small.frame_bytes, small.block_frames, defers=True)
    handler = open_proven_handler(CudaHandler, pages, pool)
    assert sum(gpu.pinned.values()) == pool.frame_bytes
    gpu.pin_limit = pool.size if fits else pool.size // 2
    pinning = BackgroundPinning(handler, pace=0)
    pinning.start()
    wait_until(lambda: pinning.is_done, 30)
    assert sum(gpu.pinned.values()) == gpu.pin_limit
    assert (pinning.error is None) == fits
    handler.shutdown()


def test_copy_benchmark_drives_the_cuda_handler(gpu, mocker):
    mocker.patch.object(benchmark, "handler_class_for", lambda device: CudaHandler)
    mocker.patch.multiple(benchmark, _MATMUL_SIZE=64)
    bench = benchmark.CopyBench([(2, 65536)], 1 << 20, CPU)
    results = [*bench.compare(rounds=2), bench.compare_matmuls(rounds=2)]
    bench.close()
    assert [r.name for r in results] == ["store", "load", "both", "matmul meanwhile"]
    assert all(len(r.ours) == len(r.limit) == 2 for r in results)
    assert type(bench.handler) is CudaHandler and gpu.batches.count(16) >= 12


def test_batch_call_has_the_signature_in_nvidias_header():
    header = Path(triton.__file__).parent / "backends/nvidia/include/cudaTypedefs.h"
    version = cuda_driver._BATCH_CALL_VERSION
    arguments = re.search(rf"PFN_cuMemcpyBatchAsync_v{version}\)\((.*)\)", header.read_text())[1]
    declared = [
        cuda_driver._POINTER if "*" in argument or "CUstream" in argument else cuda_driver._COUNT
        for argument in arguments.split(",")
    ]
    assert declared == list(cuda_driver.BatchCall._argtypes_)


def test_kernel_compiles_for_sm_90(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = triton.compiler.ASTSource(
        gather_kernel.gather,
        {"table": "*i64", "count": "i32", "tile_words": "constexpr"},
        {"tile_words": gather_kernel.TILE_WORDS},
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert ".target sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
