"""The handler that needs nothing but torch, for any device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from .cuda.driver import open_driver
from .handler import Copy
from .lanes import LaneHandler
from .pages import DevicePages
from .pool import HostPool

# vLLM leaves little device memory free, so blocks pass through it in small batches.
_BATCH_BYTES = 16 << 20


class TorchHandler(LaneHandler):
    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        accelerator = torch.accelerator.current_accelerator()
        has_streams = accelerator is not None and accelerator.type == pages.device.type
        # Without streams a device runs its work in order, whichever thread enqueued it.
        self._streams = None
        self._sparing_captures: Callable[[], AbstractContextManager[None]] = nullcontext
        if pages.device.type == "cuda":
            # Graphs are captured on streams of the normal priority, which torch hands out in turn.
            self._streams = [torch.Stream(pages.device, priority=-1) for _ in range(2)]
            with suppress(OSError, AttributeError):  # This handler must work without the driver.
                self._sparing_captures = open_driver().sparing_captures
        elif has_streams:
            self._streams = [torch.Stream(pages.device) for _ in range(2)]
        super().__init__(pages, pool)

    def _fence(self) -> torch.Event | None:
        if self._streams is None:
            return None
        return torch.accelerator.current_stream(self.pages.device).record_event()

    def _copy(self, copies: Sequence[Copy], fence: torch.Event | None, to_device: bool) -> None:
        if self._streams is None:
            self._copy_in_batches(copies, to_device)
            return
        stream = self._streams[to_device]
        torch.accelerator.set_stream(stream)  # For this thread only.
        assert fence is not None
        with self._sparing_captures():
            stream.wait_event(fence)
            try:
                self._copy_in_batches(copies, to_device)
            finally:
                stream.synchronize()

    def _copy_in_batches(self, copies: Sequence[Copy], to_device: bool) -> None:
        for copy in copies:
            block_frames = self.pool.block_frames[copy.group]
            block_ids = torch.tensor(copy.block_ids, dtype=torch.int64).to(self.pages.device)
            frames = torch.tensor(copy.frames, dtype=torch.int64).view(-1, block_frames)
            batch = max(1, _BATCH_BYTES // (block_frames * self.pool.frame_bytes))
            move = self._load_batch if to_device else self._store_batch
            for first in range(0, len(frames), batch):
                move(copy.group, block_ids[first : first + batch], frames[first : first + batch])

    def _load_batch(self, group: int, block_ids: torch.Tensor, frames: torch.Tensor) -> None:
        staged = self.pool.frames.index_select(0, frames.flatten()).view(len(frames), -1)
        staged = staged.to(self.pages.device)
        offset = 0
        for region in self.pages.regions[group]:
            region.index_copy_(0, block_ids, staged[:, offset : offset + region.shape[1]])
            offset += region.shape[1]

    def _store_batch(self, group: int, block_ids: torch.Tensor, frames: torch.Tensor) -> None:
        parts = [region.index_select(0, block_ids) for region in self.pages.regions[group]]
        padding = frames.shape[1] * self.pool.frame_bytes - self.pages.block_bytes[group]
        staged = torch.cat([*parts, parts[0].new_zeros(len(frames), padding)], dim=1).cpu()
        self.pool.frames.index_copy_(0, frames.flatten(), staged.view(-1, self.pool.frame_bytes))
