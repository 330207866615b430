"""The CUDA handler's real code, against each release of the simulated drivers."""

import re

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_kv_offload_plugin.handlers import handler_class_for
from vllm_kv_offload_plugin.handlers import pool as host_pool
from vllm_kv_offload_plugin.handlers.background import BackgroundPinning
from vllm_kv_offload_plugin.handlers.cuda import gather_kernel
from vllm_kv_offload_plugin.handlers.cuda.handler import CudaHandler
from vllm_kv_offload_plugin.handlers.handler import Copy
from vllm_kv_offload_plugin.handlers.pages import DevicePages
from vllm_kv_offload_plugin.handlers.placement import Placement
from vllm_kv_offload_plugin.handlers.plain import TorchHandler
from vllm_kv_offload_plugin.handlers.proof import open_proven_handler
from vllm_kv_offload_plugin.testing import handlers as contract
from vllm_kv_offload_plugin.testing.handlers import (
    large_pages,
    layers_outermost,
    make_cache,
    wait_for,
)

from ..gpu.devices import simulated
from ..gpu.simulated_driver import RELEASES
from ..servers import wait_until

CPU = torch.device("cpu")
MIB = 1 << 20


def on(*releases):
    return pytest.mark.parametrize("gpu", releases, indirect=True)


@pytest.fixture
def gpu(request):
    with simulated(getattr(request, "param", RELEASES[0])) as device:
        yield device


@pytest.fixture
def open_handler(gpu):
    handlers = []

    def open_handler(pages, pool):
        handlers.append(open_proven_handler(CudaHandler, pages, pool))
        assert type(handlers[-1]) is CudaHandler
        gpu.calls, gpu.launches = [], []
        return handlers[-1]

    yield open_handler
    for handler in handlers:
        handler.shutdown()


def run(submit, handler, *copies):
    submit(0, copies)
    assert wait_for(handler)[0].error is None


@pytest.mark.slow
@on(*RELEASES[1:])
@pytest.mark.usefixtures("gpu")
class TestOtherDrivers(contract.HandlerContract):
    handler_class = CudaHandler


def test_amd_gpus_get_this_handler_too(mocker):
    mocker.patch.object(torch.version, "hip", "7.1")
    assert handler_class_for(torch.device("cuda")) is CudaHandler


@pytest.mark.parametrize(
    ("gpu", "calls", "launches"),
    [
        ("CUDA 13.0", [6], []),
        ("CUDA 12.8", [6], []),
        ("CUDA 12.4", [1], [6]),  # The one call sends the kernel its table.
        ("ROCm 7.1", [6], []),
        ("ROCm 6.4", [1] * 6, []),
    ],
    indirect=["gpu"],
)
def test_every_driver_stores_to_pinned_memory_in_its_best_way(gpu, open_handler, calls, launches):
    handler = open_handler(*make_cache(layers_outermost, CPU))
    run(handler.store, handler, Copy(0, [1, 5], [0, 2]))
    assert gpu.is_pinned(handler.pool.address, handler.pool.size)
    assert (gpu.calls, gpu.launches) == (calls, launches)


def test_a_job_is_one_batch_of_merged_neighbours(gpu, open_handler):
    handler = open_handler(*make_cache(contract.blocks_outermost, CPU))
    run(handler.store, handler, Copy(0, [1, 2, 3, 7], [4, 5, 6, 7]), Copy(0, [8], [8]))
    assert gpu.calls == [2]


@pytest.mark.parametrize(
    ("layout", "batch_piece_s", "launches"),
    [
        (layers_outermost, 1e-7, [6]),
        (large_pages, 1e-7, []),
        (layers_outermost, 0, []),
        (large_pages, 1e-5, [4]),
    ],
)
def test_loads_take_the_way_that_was_faster_at_start(
    gpu, open_handler, layout, batch_piece_s, launches
):
    gpu.batch_piece_s = batch_piece_s
    handler = open_handler(*make_cache(layout, CPU))
    run(handler.load, handler, Copy(0, [1, 5], [0, 2]))
    assert gpu.launches == launches


@on("CUDA 13.0", "CUDA 12.8", "ROCm 7.1")
def test_no_batch_has_more_than_8192_pieces(gpu, open_handler):
    layer = torch.arange(2 * 8200).view(-1, 1)
    pool = host_pool.HostPool(8200, layer.itemsize, [1])
    handler = open_handler(DevicePages([[layer]], len(layer), CPU), pool)
    run(handler.store, handler, Copy(0, range(0, len(layer), 2), range(8200)))
    assert gpu.calls == [8192, 8]
    assert pool.frames.view(layer.dtype).equal(layer[::2])


def test_pool_beyond_the_largest_pin_is_pinned(gpu, open_handler):
    pages, _ = make_cache(large_pages, CPU)
    pool = host_pool.HostPool(5 << 10, MIB, [1])  # Hardly any of it is ever claimed.
    open_handler(pages, pool)
    assert sum(size for at, size in gpu.pinned.items() if 0 <= at - pool.address < pool.size) == (
        5 << 30
    )


def test_trial_is_hidden_from_the_watch_for_late_compilations(gpu, open_handler, mocker):
    watch = mocker.Mock(side_effect=RuntimeError("a compilation during inference"))
    mocker.patch.object(triton.knobs.runtime, "jit_post_compile_hook", watch)
    handler = open_handler(*make_cache(layers_outermost, CPU))
    run(handler.load, handler, Copy(0, [1, 5], [0, 2]))
    assert (gpu.launches, watch.called) == ([6], False)
    assert triton.knobs.runtime.jit_post_compile_hook is watch


@on("CUDA 12.4")
def test_job_beyond_one_launch_is_split(gpu, open_handler, mocker):
    mocker.patch.object(gather_kernel.Gatherer, "capacity", 4)
    gpu.call_s = 1e-3
    pages, pool = make_cache(layers_outermost, CPU)
    handler = open_handler(pages, pool)
    run(handler.store, handler, Copy(0, [1, 5, 3], [0, 2, 4]))
    assert gpu.launches == [4, 4, 1]
    assert pool.frames[[0, 2, 4]].equal(torch.cat(pages.regions[0], dim=1)[[1, 5, 3]])


@on("CUDA 12.4")
@pytest.mark.parametrize("layout", [contract.side_buffers, large_pages])
def test_kernels_own_code_copies_both_ways(gpu, open_handler, layout):
    pages, pool = make_cache(layout, CPU)
    handler = open_handler(pages, pool)
    gpu.interprets_kernel = True
    run(handler.store, handler, Copy(0, [1], [4]))
    run(handler.load, handler, Copy(0, [7], [4]))
    assert len(gpu.launches) == 2
    assert all(region[7].equal(region[1]) for region in pages.regions[0])


def test_driver_serves_when_the_kernel_cannot(gpu, open_handler, mocker, logged):
    mocker.patch.object(gather_kernel.Gatherer, "launch", side_effect=OSError("no C compiler"))
    handler = open_handler(*make_cache(layers_outermost, CPU))
    run(handler.load, handler, Copy(0, [1, 5], [0, 2]))
    assert gpu.calls == [6]
    assert "no C compiler" in logged[0]


def test_no_copy_spans_two_pinned_ranges(gpu, open_handler, mocker):
    mocker.patch.object(host_pool, "SPAN_BYTES", 4096)
    pages, pool = make_cache(contract.blocks_outermost, CPU)
    handler = open_handler(pages, pool)
    run(handler.store, handler, Copy(0, range(12), range(12)))
    assert gpu.calls == [-(-pool.size // 4096)]
    assert pool.frames.equal(pages.regions[0][0])


@on(*RELEASES)
def test_failed_copy_is_reported_only_when_all_have_stopped(gpu, open_handler):
    gpu.call_s = 0
    handler = open_handler(*make_cache(large_pages, CPU))
    gpu.copy_status = 1
    handler.load(0, [Copy(0, [1], [1])])
    assert re.search(r"Memcpy\w+ failed with INVALID_VALUE", wait_for(handler)[0].error)
    assert not any(stream.queue for stream in gpu.streams.values())


@on("CUDA 13.0", "ROCm 7.1")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"pin_limit": 200_000}, "pinning 1.5 MiB of host memory failed.*OUT_OF_MEMORY.*ulimit -l"),
        ({"copy_status": 801}, "NOT_SUPPORTED"),
    ],
)
def test_falls_back_to_torch_and_names_the_cause(gpu, logged, mocker, fault, cause):
    mocker.patch.object(host_pool, "SPAN_BYTES", 1 << 16)
    vars(gpu).update(fault)
    handler = open_proven_handler(CudaHandler, *make_cache(large_pages, CPU))
    handler.shutdown()
    assert type(handler) is TorchHandler
    assert re.search(cause, logged[0])


@on("ROCm 7.1")  # It pins no table for the kernel.
@pytest.mark.parametrize("fits", [True, False])
def test_deferred_pins_are_small_and_spare_a_capture(gpu, open_handler, mocker, fits):
    mocker.patch.object(host_pool, "_START_BYTES", 1)
    pages, _ = make_cache(large_pages, CPU)
    pool = host_pool.HostPool(3, 27 * MIB, [1], defers=True)
    handler = open_handler(pages, pool)
    assert sum(gpu.pinned.values()) == 33 * MIB
    gpu.pin_limit = pool.size if fits else 49 * MIB
    pinning = BackgroundPinning(handler, Placement(), pace=0)
    with gpu.capturing():
        pinning.start()
        wait_until(lambda: pinning.is_done, 30)
    assert sum(gpu.pinned.values()) == gpu.pin_limit
    assert max(gpu.pinned.values()) == 8 * MIB
    assert (pinning.error is None) == fits


@pytest.mark.slow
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
