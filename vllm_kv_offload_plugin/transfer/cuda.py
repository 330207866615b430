"""The handler for NVIDIA GPUs."""

from collections.abc import Sequence

import numpy as np
import torch

from ..logs import logger
from ..sizes import format_size
from . import cuda_driver, gather_kernel
from .gather_kernel import WORD_BYTES
from .handler import Copy
from .lanes import LaneHandler
from .pages import DevicePages
from .pieces import PieceMap, Pieces
from .pool import HostPool

# The batch call's cost for each piece matters only below this. On an H100 it does up to 24 KiB.
_LARGE_PIECE_BYTES = 256 << 10
# Enough that a launch's fixed cost does not decide it.
_TRIAL_BYTES = 64 << 20
_TRIAL_PIECES = 8192
_TRIAL_ROUNDS = 3
# The kernel takes multiprocessors from the model, so it has to be clearly faster.
_KERNEL_GAIN = 1.1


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
        self._map = PieceMap(pages, pool, pool.span_bytes)
        self._pinned: list[int] = []
        self._kernel_reads_pool = True
        self.pages, self.pool = pages, pool
        try:
            for span in pool.start_spans:
                self.pin(span)
            self._gathered_groups = self._choose_gathered_groups()
        except BaseException:
            self._unpin()
            raise
        super().__init__(pages, pool)

    def pin(self, span: range) -> None:
        torch.cuda.set_device(self.pages.device)
        address = self.pool.address + span.start
        try:
            self._kernel_reads_pool &= cuda_driver.pin(address, len(span))
        except cuda_driver.DriverError as error:
            raise cuda_driver.DriverError(
                f"pinning {format_size(self.pool.size)} of host memory failed ({error}). Lower "
                "cpu_bytes_to_use, or raise the limit on locked memory (ulimit -l)"
            ) from error
        self._pinned.append(address)

    def _choose_gathered_groups(self) -> set[int]:
        """The groups that load faster by the kernel. The crossover differs between GPUs."""
        piece_bytes = {
            group: self.pages.block_bytes[group] // len(size) // WORD_BYTES * WORD_BYTES
            for group, (address, stride, _, offset, size) in enumerate(self._map.templates)
            if self._kernel_reads_pool
            and 0 < self.pages.block_bytes[group] < _LARGE_PIECE_BYTES * len(size)
            and not ((address | stride | offset | size | self.pool.frame_bytes) % WORD_BYTES).any()
        }
        try:
            winners = set(filter(self._kernel_wins, set(piece_bytes.values())))
        except cuda_driver.DriverError:
            raise
        except Exception as error:  # Triton needs a C compiler, for one.
            logger.warning("Small KV pages load without the kernel, whose trial failed: %r", error)
            return set()
        return {group for group, size in piece_bytes.items() if size in winners}

    def _kernel_wins(self, piece_bytes: int) -> bool:
        span = max(self.pool.start_spans, key=len)
        count = min(min(len(span), _TRIAL_BYTES) // piece_bytes, _TRIAL_PIECES)
        scratch = torch.empty(count * piece_bytes, dtype=torch.uint8, device=self.pages.device)
        offsets = np.arange(count, dtype=np.int64) * piece_bytes
        # In opposite orders, or the driver might merge them.
        pieces = Pieces(
            scratch.data_ptr() + offsets,
            self.pool.address + span.start + offsets[::-1],
            np.full(count, piece_bytes, dtype=np.int64),
        )
        kernel_s, batch_s = (
            min(self._move(gathered, batched, self._fence(), True) for _ in range(_TRIAL_ROUNDS))
            for gathered, batched in ((pieces, None), (None, pieces))
        )
        logger.info(
            "KV pieces of %s load at %.1f GB/s by kernel, and at %.1f by batch call.",
            format_size(piece_bytes),
            *(len(scratch) / seconds / 1e9 for seconds in (kernel_s, batch_s)),
        )
        return kernel_s * _KERNEL_GAIN < batch_s

    def _unpin(self) -> None:
        while self._pinned:
            cuda_driver.unpin(self._pinned.pop())

    def _fence(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.pages.device))
        return event

    def _copy(self, copies: Sequence[Copy], fence: torch.cuda.Event, to_device: bool) -> float:
        torch.cuda.set_device(self.pages.device)
        gathered_groups = self._gathered_groups if to_device and self._kernel_reads_pool else ()
        gathered = [copy for copy in copies if copy.group in gathered_groups]
        batched = [copy for copy in copies if copy.group not in gathered_groups]
        return self._move(
            self._map.pieces(gathered) if gathered else None,
            self._map.pieces(batched) if batched else None,
            fence,
            to_device,
        )

    def _move(
        self,
        gathered: Pieces | None,
        batched: Pieces | None,
        fence: torch.cuda.Event,
        to_device: bool,
    ) -> float:
        stream = self._streams[to_device]
        start = torch.cuda.Event(enable_timing=True)
        # A blocking event lets this thread sleep, where the default would spin on a core.
        end = torch.cuda.Event(enable_timing=True, blocking=True)
        stream.wait_event(fence)
        start.record(stream)
        try:
            if gathered:
                with torch.cuda.stream(stream):
                    gather_kernel.launch(gathered, self.pages.device)
            if batched:
                self._batch_copy(*batched.oriented(to_device), stream.cuda_stream)
        finally:
            end.record(stream)
            end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def shutdown(self) -> None:
        super().shutdown()
        if not any(thread.is_alive() for thread in self._threads):
            self._unpin()
