"""Real models' KV tensors, checked on the raw buffer by vLLM's own offsets and page sizes."""

from contextlib import suppress
from functools import partial

import pytest
import torch

from vllm_kv_offload_plugin.handlers.cuda.handler import CudaHandler
from vllm_kv_offload_plugin.handlers.handler import Copy
from vllm_kv_offload_plugin.handlers.host import HostHandler
from vllm_kv_offload_plugin.handlers.plain import TorchHandler
from vllm_kv_offload_plugin.handlers.proof import open_proven_handler
from vllm_kv_offload_plugin.testing.handlers import wait_for

from ..layouts.caches import open_cache, page_ranges
from ..layouts.fixture import CASES
from .devices import IS_REAL

HANDLERS = [CudaHandler, TorchHandler]
with suppress(ImportError):
    import numba  # noqa: F401  The CPU's handler needs it, but `make gpu` must not.

    HANDLERS += [] if IS_REAL else [HostHandler]

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_byte_of_a_page_comes_back(gpu, case):
    raw, groups, pages, pool = open_cache(case, gpu.device)
    torch.manual_seed(0)
    raw[: len(raw) // 8 * 8].view(torch.int64).random_(-(1 << 63), None)
    proven = open_proven_handler(CudaHandler, pages, pool)
    proven.shutdown()
    assert type(proven) is CudaHandler
    for handler_class in HANDLERS:
        handler = handler_class(pages, pool)
        for index, group in enumerate(groups):
            move_block(handler, index, raw, partial(page_ranges, case, group))
        handler.shutdown()
    pool.close()


def move_block(handler, group, raw, ranges_of):
    def pages_of(*blocks):
        return [raw[start:stop] for block in blocks for start, stop in ranges_of(block)]

    source, target = handler.pages.num_blocks - 1, 2
    frames = range(handler.pool.block_frames[group])[::-1]
    expected = torch.cat(pages_of(source, target - 1, target + 1))
    handler.pool.frames.zero_()
    handler.store(0, [Copy(group, [source], frames)])
    assert wait_for(handler)[0].error is None
    for page, original in zip(pages_of(target), pages_of(source), strict=True):
        torch.bitwise_not(original, out=page)
    handler.load(1, [Copy(group, [target], frames)])
    assert wait_for(handler)[0].error is None
    assert not torch.cat(pages_of(target, target - 1, target + 1)).sub_(expected).max()
