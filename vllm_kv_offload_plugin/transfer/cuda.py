"""The handler for NVIDIA GPUs."""

import math
import mmap
from collections.abc import Sequence

import torch

from ..sizes import format_size
from . import cuda_driver, gather_kernel
from .gather_kernel import WORD_BYTES
from .handler import Copy
from .lanes import LaneHandler
from .pages import DevicePages
from .pieces import PieceMap
from .pool import HostPool

# On an H100 the batch call loads pieces up to this size at only 4-7 GB/s.
SMALL_PIECE_BYTES = 24 << 10
# The pool is pinned in ranges, because one very large registration may be refused.
PINNED_RANGE_BYTES = 16 << 30


class CudaHandler(LaneHandler):
    """Loads and stores have a stream each, which waits for an event on the model's stream.

    So a store reads a block only after the kernel that writes it, and a load writes one only
    after earlier steps have read or zeroed it. The model's stream waits for nothing: it is given
    a loaded block only once the load has been reported.
    """

    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        torch.cuda.set_device(pages.device)  # The driver calls need its context.
        self._batch_copy = cuda_driver.BatchCopier()
        self._streams = [torch.cuda.Stream(pages.device) for _ in range(2)]
        # Ranges start on both a page and a frame, and no piece is merged across their borders.
        unit = math.lcm(pool.frame_bytes, mmap.PAGESIZE)
        range_bytes = max(PINNED_RANGE_BYTES // unit, 1) * unit
        self._map = PieceMap(pages, pool, range_bytes)
        self._pinned: list[int] = []
        kernel_reads_pool = self._pin(pool, range_bytes)
        self._gathered_groups = {
            group
            for group, (address, stride, _, offset, size) in enumerate(self._map.templates)
            if kernel_reads_pool
            and pages.block_bytes[group] <= SMALL_PIECE_BYTES * len(size)
            and not ((address | stride | offset | size | pool.frame_bytes) % WORD_BYTES).any()
        }
        super().__init__(pages, pool)

    def _pin(self, pool: HostPool, range_bytes: int) -> bool:
        kernel_reads_pool = True
        try:
            for offset in range(0, pool.size, range_bytes):
                size = min(range_bytes, pool.size - offset)
                kernel_reads_pool &= cuda_driver.pin(pool.address + offset, size)
                self._pinned.append(pool.address + offset)
        except cuda_driver.DriverError as error:
            self._unpin()
            raise cuda_driver.DriverError(
                f"pinning {format_size(pool.size)} of host memory failed ({error}). Lower "
                "cpu_bytes_to_use, or raise the limit on locked memory (ulimit -l)"
            ) from error
        return kernel_reads_pool

    def _unpin(self) -> None:
        while self._pinned:
            cuda_driver.unpin(self._pinned.pop())

    def _fence(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.pages.device))
        return event

    def _copy(self, copies: Sequence[Copy], fence: torch.cuda.Event, to_device: bool) -> float:
        torch.cuda.set_device(self.pages.device)
        stream = self._streams[to_device]
        gathered_groups = self._gathered_groups if to_device else ()
        gathered = [copy for copy in copies if copy.group in gathered_groups]
        batched = [copy for copy in copies if copy.group not in gathered_groups]
        start = torch.cuda.Event(enable_timing=True)
        # A blocking event lets this thread sleep, where the default would spin on a core.
        end = torch.cuda.Event(enable_timing=True, blocking=True)
        gathered_pieces = self._map.pieces(gathered) if gathered else None
        batched_pieces = self._map.pieces(batched).oriented(to_device) if batched else None
        stream.wait_event(fence)
        start.record(stream)
        try:
            if gathered_pieces:
                with torch.cuda.stream(stream):
                    gather_kernel.launch(gathered_pieces, self.pages.device)
            if batched_pieces:
                self._batch_copy(*batched_pieces, stream.cuda_stream)
        finally:
            end.record(stream)
            end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def shutdown(self) -> None:
        super().shutdown()
        if not any(thread.is_alive() for thread in self._threads):
            self._unpin()
