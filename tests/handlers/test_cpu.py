import threading

import numpy as np
import pytest
import torch

from vllm_kv_offload_plugin.handlers import handler_class_for, host, plain, proof
from vllm_kv_offload_plugin.handlers.handler import Copy
from vllm_kv_offload_plugin.handlers.host import HostHandler
from vllm_kv_offload_plugin.handlers.host_kernel import compile_copier
from vllm_kv_offload_plugin.handlers.pages import DevicePages
from vllm_kv_offload_plugin.handlers.plain import TorchHandler
from vllm_kv_offload_plugin.testing import handlers as contract
from vllm_kv_offload_plugin.testing.handlers import layers_outermost, make_cache, storages, wait_for

CPU = torch.device("cpu")


class TestHostHandler(contract.HandlerContract):
    handler_class = HostHandler

    def test_copies_run_off_the_calling_thread_and_without_the_gil(self, open_bench):
        _, _, handler = open_bench(layers_outermost)
        assert handler._copy_pieces.targetoptions["nogil"]
        threads = []
        handler._copy_pieces = lambda *pieces: threads.append(threading.current_thread())
        handler.store(0, [Copy(0, [1], [1])])
        wait_for(handler)
        assert [thread.name for thread in threads] == ["kv-offload-store"]


class TestHostHandlerWithLargeJobs(contract.HandlerContract):
    handler_class = HostHandler

    @pytest.fixture(autouse=True)
    def all_are_streamed(self, mocker):
        mocker.patch.object(host, "_STREAMED_JOB_BYTES", 0)


class TestTorchHandler(contract.HandlerContract):
    handler_class = TorchHandler

    @pytest.fixture(autouse=True)
    def small_batches(self, mocker):
        mocker.patch.object(plain, "_BATCH_BYTES", 5000)

    def test_an_error_is_the_jobs_result(self, open_bench):
        _, _, handler = open_bench(layers_outermost)
        handler.store(0, [Copy(0, [99], [1])])
        handler.store(1, [Copy(0, [1], [1])])
        failed, done = wait_for(handler, 2)
        assert "out of range" in failed.error
        assert done.error is None


@pytest.mark.parametrize(
    ("device", "name"), [("cpu", "HostHandler"), ("cuda", "CudaHandler"), ("xpu", "TorchHandler")]
)
def test_handler_is_chosen_by_the_device(device, name):
    assert handler_class_for(torch.device(device)).__name__ == name


@pytest.mark.parametrize("from_pool", [False, True])
def test_streamed_copy_is_exact_at_any_alignment_and_size(from_pool):
    rng = np.random.default_rng(0)
    source = rng.integers(1, 256, 1 << 20, np.uint8)
    target, expected = np.zeros_like(source), np.zeros_like(source)
    sizes = np.array([1, 63, 64, 65, 127, 128, 2047, 4096, 18_432, 70_001] * 3)
    starts = np.arange(len(sizes)) * 67 + np.cumsum(sizes) - sizes
    origins = rng.integers(0, len(source) - sizes)
    for start, origin, size in zip(starts, origins, sizes, strict=True):
        expected[start : start + size] = source[origin : origin + size]
    compile_copier()(
        target.ctypes.data + starts, source.ctypes.data + origins, sizes, True, from_pool
    )
    assert (target == expected).all()


class SkipsALayer(HostHandler):
    def _copy(self, copies, fence, to_device):
        pieces = self._map.pieces(copies).oriented(to_device)
        self._copy_pieces(*(column[1:] for column in pieces), False, to_device)


class WritesTheNextBlockToo(HostHandler):
    def load(self, job_id, copies):
        (copy,) = copies
        super().load(job_id, [copy, copy._replace(block_ids=[copy.block_ids[0] + 1])])


@pytest.mark.parametrize("broken", [SkipsALayer, WritesTheNextBlockToo])
def test_handler_that_fails_its_proof_is_replaced(broken, logged):
    pages, pool = make_cache(layers_outermost, CPU)
    before = storages(pages)[0].clone()
    handler = proof.open_proven_handler(broken, pages, pool)
    handler.shutdown()
    assert type(handler) is TorchHandler
    assert f"{broken.__name__} changed a block" in logged[0]
    assert storages(pages)[0].equal(before)


def test_handler_that_never_answers_stops_the_start(mocker):
    mocker.patch.object(proof, "_TIMEOUT_S", 0.01)
    mocker.patch.object(HostHandler, "poll", return_value=[])
    with pytest.raises(proof.StuckCopyError, match="did not copy one block"):
        proof.open_proven_handler(HostHandler, *make_cache(layers_outermost, CPU))


@pytest.mark.parametrize(
    ("layout", "widths"),
    [
        (contract.layers_outermost, [[512] * 3]),
        (contract.blocks_outermost, [[1536]]),
        (contract.heads_outermost, [[512] * 8]),
        (contract.kernel_blocks_with_padding, [[256] * 4]),
        (contract.overlaid_groups_of_unequal_pages, [[4096, 4096], [1001], []]),
    ],
)
def test_regions_cover_each_byte_once_and_no_padding(layout, widths):
    pages = DevicePages(layout(CPU), contract.BLOCKS, CPU)
    assert [[region.shape[1] for region in group] for group in pages.regions] == widths


def test_tensor_that_does_not_start_with_blocks_is_refused():
    with pytest.raises(ValueError, match="does not start with a multiple of the 12 blocks"):
        DevicePages([[torch.empty(2, 12, 16)]], 12, CPU)
