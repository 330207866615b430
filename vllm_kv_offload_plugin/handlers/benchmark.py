"""Measures a handler's copies beside one contiguous copy of the same bytes."""

import ctypes
import random
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from ..cache.frames import choose_frames
from . import handler_class_for
from .handler import Copy, TransferHandler
from .numa import cpus_near
from .pages import DevicePages
from .pool import HostPool
from .proof import open_proven_handler

_MATMUL_SIZE, _CPU_MATMUL_SIZE = 4096, 128
_MATMULS = 100
_POLL_S = 0.0002


class Comparison(NamedTuple):
    name: str
    unit: str
    ours: list[float]
    limit: list[float]


class CopyBench:
    """A cache of which a scattered half is copied each way."""

    def __init__(
        self,
        groups: Sequence[tuple[int, int]],
        size: int,
        device: torch.device,
        *,
        blocks_outermost: bool = False,
        handler_class: type[TransferHandler] | None = None,
    ) -> None:
        """Each group is its number of layers, and the bytes of one layer's page."""
        count = max(size // sum(layers * page_bytes for layers, page_bytes in groups), 1)
        ones = partial(torch.ones, dtype=torch.uint8, device=device)
        layers = [
            ones(2 * count, layer_count, page_bytes).unbind(1)
            if blocks_outermost
            else ones(layer_count, 2 * count, page_bytes).unbind(0)
            for layer_count, page_bytes in groups
        ]
        pages = DevicePages(layers, 2 * count, device)
        block_frames, (frame_bytes,) = choose_frames([pages.block_bytes])
        self._pool = HostPool(2 * count * sum(block_frames), frame_bytes, block_frames)
        self._pool.populate(cpus=cpus_near(device))
        self._device = device
        self.size = count * sum(pages.block_bytes)
        self.handler = open_proven_handler(
            handler_class or handler_class_for(device), pages, self._pool
        )
        rng = random.Random(0)
        blocks = rng.sample(range(2 * count), 2 * count)
        frames = iter(rng.sample(range(len(self._pool.frames)), len(self._pool.frames)))
        self._copies = {
            to_device: [
                Copy(
                    group,
                    array("i", blocks[to_device::2]),
                    array("i", [next(frames) for _ in range(count * each)]),
                )
                for group, each in enumerate(block_frames)
            ]
            for to_device in (False, True)
        }
        self._plain = {to_device: self._contiguous(to_device) for to_device in (False, True)}

    def _contiguous(self, to_device: bool) -> Callable[[], None]:
        is_cuda = self._device.type == "cuda"
        host = torch.ones(self.size, dtype=torch.uint8, pin_memory=is_cuda)
        device = torch.ones(self.size, dtype=torch.uint8, device=self._device)
        target, source = (device, host) if to_device else (host, device)
        stream = torch.cuda.Stream(self._device) if is_cuda else None

        def copy() -> None:
            if stream is None:
                ctypes.memmove(target.data_ptr(), source.data_ptr(), self.size)
                return
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
            stream.synchronize()

        return copy

    def _ours(self, directions: Sequence[bool]) -> None:
        for to_device in directions:
            submit = self.handler.load if to_device else self.handler.store
            submit(to_device, self._copies[to_device])
        pending = len(directions)
        while pending:
            time.sleep(_POLL_S)
            for result in self.handler.poll():
                pending -= 1
                if result.error:
                    raise RuntimeError(f"a copy failed: {result.error}")

    def _limit(self, directions: Sequence[bool]) -> None:
        threads = [threading.Thread(target=self._plain[to_device]) for to_device in directions]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def compare(self, rounds: int) -> Iterator[Comparison]:
        for name, directions in (("store", [False]), ("load", [True]), ("both", [False, True])):
            result = Comparison(name, "GB/s", [], [])
            for _ in range(1 + rounds):
                for samples, copy in ((result.ours, self._ours), (result.limit, self._limit)):
                    seconds = _seconds(partial(copy, directions))
                    samples.append(len(directions) * self.size / seconds / 1e9)
            del result.ours[0], result.limit[0]  # The warm-up.
            yield result
        if self._device.type == "cuda":
            yield self.compare_matmuls(rounds)

    def compare_matmuls(self, rounds: int) -> Comparison:
        """The rate of a matmul loop while copies run both ways, and without them."""
        is_cuda = self._device.type == "cuda"
        size, dtype = (_MATMUL_SIZE, torch.bfloat16) if is_cuda else (_CPU_MATMUL_SIZE, None)
        matrix = torch.ones(size, size, dtype=dtype, device=self._device)
        # Not the stream that copies wait for, or the loop would hold them up.
        stream = torch.cuda.Stream(self._device) if is_cuda else None

        def multiply() -> None:
            with torch.cuda.stream(stream):
                for _ in range(_MATMULS):
                    torch.mm(matrix, matrix)
            if stream:
                stream.synchronize()

        multiply()
        result = Comparison("matmul meanwhile", "1/s", [], [])
        for _ in range(rounds):
            result.limit.append(_MATMULS / _seconds(multiply))
            with self._copying():
                result.ours.append(_MATMULS / _seconds(multiply))
        return result

    @contextmanager
    def _copying(self) -> Iterator[None]:
        stop = threading.Event()

        def copy() -> None:
            while not stop.is_set():
                self._ours([False, True])

        thread = threading.Thread(target=copy)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def close(self) -> None:
        self.handler.shutdown()
        self._pool.close()


def _seconds(action: Callable[[], None]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
