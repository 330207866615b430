"""What every transfer handler must do."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pytest
import torch

from ..handlers.handler import Copy, CopyResult, TransferHandler
from ..handlers.pages import DevicePages
from ..handlers.pool import HostPool
from ..handlers.proof import open_proven_handler

BLOCKS = 12

Layers = list[list[torch.Tensor]]
Layout = Callable[[torch.device], Layers]


def layers_outermost(device: torch.device) -> Layers:
    return [list(torch.empty(3, BLOCKS, 2, 16, 8, dtype=torch.float16, device=device))]


def blocks_outermost(device: torch.device) -> Layers:
    return [list(torch.empty(BLOCKS, 3, 2, 16, 8, dtype=torch.bfloat16, device=device).unbind(1))]


def heads_outermost(device: torch.device) -> Layers:
    return [[layer.transpose(0, 1) for layer in torch.empty(2, 4, BLOCKS, 16, 8, device=device)]]


def kernel_blocks_with_padding(device: torch.device) -> Layers:
    return [[torch.empty(BLOCKS * 4, 80, device=device)[:, :64].unflatten(1, (1, 8, 8))]]


def overlaid_groups_of_unequal_pages(device: torch.device) -> Layers:
    raw = torch.empty(2, BLOCKS, 6000, dtype=torch.uint8, device=device)
    attention = [layer[:, :4096].view(torch.float16) for layer in raw]
    return [[*attention, attention[0]], [raw[0, :, :1001]], []]  # One alias, and one empty group.


def side_buffers(device: torch.device) -> Layers:
    index = torch.empty(BLOCKS, 16, 3, dtype=torch.uint8, device=device)
    scales = torch.empty(BLOCKS, 16, device=device)
    return [[torch.empty(BLOCKS, 16, 64, device=device).to(torch.float8_e4m3fn), index, scales]]


def large_pages(device: torch.device) -> Layers:
    return [list(torch.empty(2, BLOCKS, 8, 16, 256, dtype=torch.float16, device=device))]


LAYOUTS = [
    layers_outermost,
    blocks_outermost,
    heads_outermost,
    kernel_blocks_with_padding,
    overlaid_groups_of_unequal_pages,
    side_buffers,
    large_pages,
]


def storages(pages: DevicePages) -> list[torch.Tensor]:
    found = {t.untyped_storage().data_ptr(): t for group in pages.layers for t in group}
    return [
        torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage())
        for t in found.values()
    ]


def scramble(pages: DevicePages) -> None:
    for storage in storages(pages):
        storage.copy_(torch.randint(256, storage.shape, dtype=torch.uint8))


def raw(layer: torch.Tensor) -> torch.Tensor:
    return layer.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[layer.element_size()])


def make_cache(
    layout: Layout, device: torch.device, parts: int = 1
) -> tuple[DevicePages, HostPool]:
    """A block of the largest group takes about `parts` frames."""
    torch.manual_seed(0)
    pages = DevicePages(layout(device), BLOCKS, device)
    frame_bytes = -(-max(pages.block_bytes) // (16 * parts)) * 16
    block_frames = [max(-(-size // frame_bytes), 1) for size in pages.block_bytes]
    scramble(pages)
    return pages, HostPool(BLOCKS * sum(block_frames), frame_bytes, block_frames)


def wait_for(handler: TransferHandler, count: int = 1) -> list[CopyResult]:
    results: list[CopyResult] = []
    deadline = time.monotonic() + 60
    while len(results) < count:
        assert time.monotonic() < deadline, "a job was never reported"
        results += handler.poll()
        time.sleep(0.0005)
    return results


class Bench(NamedTuple):
    pages: DevicePages
    pool: HostPool
    handler: TransferHandler


class HandlerContract:
    """Subclass it, and set `handler_class`, and `device` if it is not the CPU."""

    device = torch.device("cpu")
    handler_class: type[TransferHandler]

    @pytest.fixture
    def open_bench(self) -> Iterator[Callable[..., Bench]]:
        handlers = []

        def open_bench(layout: Layout, parts: int = 1) -> Bench:
            pages, pool = make_cache(layout, self.device, parts)
            handlers.append(self.handler_class(pages, pool))
            return Bench(pages, pool, handlers[-1])

        yield open_bench
        for handler in handlers:
            handler.shutdown()

    @pytest.mark.parametrize("scattered", [False, True])
    @pytest.mark.parametrize("parts", [1, 3])
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_blocks_come_back_and_nothing_else_changes(
        self, open_bench: Callable[..., Bench], layout: Layout, parts: int, scattered: bool
    ) -> None:
        pages, pool, handler = open_bench(layout, parts)
        sources, targets, frames = [*range(BLOCKS)], [*range(BLOCKS)], [*range(len(pool.frames))]
        shuffler = random.Random(0)
        for items in (sources, targets, frames) if scattered else ():
            shuffler.shuffle(items)
        targets = targets[2:] + targets[:2]
        stores, loads = [], []
        for group in (g for g, size in enumerate(pages.block_bytes) if size):
            taken = [frames.pop(0) for _ in range(4 * pool.block_frames[group])]
            stores.append(Copy(group, sources[4 * group : 4 * group + 4], taken))
            loads.append(Copy(group, targets[4 * group : 4 * group + 4], taken))
        stored = [[raw(t)[list(c.block_ids)].cpu() for t in pages.layers[c.group]] for c in stores]
        handler.store(7, stores)
        assert [(r.job_id, r.error) for r in wait_for(handler)] == [(7, None)]
        assert not pool.frames[frames].any(), "a frame of no copy was written"

        def expected_after_load() -> list[torch.Tensor]:
            before = [storage.clone() for storage in storages(pages)]
            for copy, contents in zip(loads, stored, strict=True):
                for layer, content in zip(pages.layers[copy.group], contents, strict=True):
                    raw(layer)[list(copy.block_ids)] = content.to(self.device)
            after = [storage.cpu().clone() for storage in storages(pages)]
            for storage, original in zip(storages(pages), before, strict=True):
                storage.copy_(original)
            return after

        scramble(pages)
        expected = expected_after_load()
        handler.load(8, loads)
        assert [(r.job_id, r.error) for r in wait_for(handler)] == [(8, None)]
        assert all(s.cpu().equal(e) for s, e in zip(storages(pages), expected, strict=True))

    @pytest.mark.parametrize("layout", [heads_outermost, side_buffers])
    def test_load_within_a_step_is_no_job(
        self, open_bench: Callable[..., Bench], layout: Layout
    ) -> None:
        pages, pool, handler = open_bench(layout, 3)
        frames = [*range(2 * pool.block_frames[0])][::-1]
        handler.store(0, [Copy(0, [1, 2], frames)])
        wait_for(handler)
        seconds = handler.load_in_step([Copy(0, [9, 5], frames)])
        while seconds() is None:
            time.sleep(0.0005)
        assert all(raw(layer)[[9, 5]].equal(raw(layer)[[1, 2]]) for layer in pages.layers[0])
        assert handler.poll() == []

    def test_each_job_is_reported_once(self, open_bench: Callable[..., Bench]) -> None:
        _, _, handler = open_bench(layers_outermost)
        for job_id in range(BLOCKS):
            submit = handler.load if job_id % 3 == 0 else handler.store
            submit(job_id, [Copy(0, [job_id], [job_id])])
        results = wait_for(handler, BLOCKS)
        assert sorted(result.job_id for result in results) == [*range(BLOCKS)]
        assert all(result.seconds > 0 for result in results)
        assert handler.poll() == []

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_proof_passes_and_leaves_the_cache_as_it_was(self, layout: Layout) -> None:
        pages, pool = make_cache(layout, self.device)
        before = [storage.clone() for storage in storages(pages)]
        threads = set(threading.enumerate())
        handler = open_proven_handler(self.handler_class, pages, pool)
        handler.shutdown()
        assert type(handler) is self.handler_class
        assert all(s.equal(b) for s, b in zip(storages(pages), before, strict=True))
        assert set(threading.enumerate()) <= threads, "shutdown left a thread"
