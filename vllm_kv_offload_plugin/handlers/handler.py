"""The interface of transfer handlers. The scheduler half imports it too, and needs no torch."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .pages import DevicePages
    from .pool import HostPool


class Copy(NamedTuple):
    """Blocks of one group, and `pool.block_frames[group]` host frames for each, in order."""

    group: int
    block_ids: Sequence[int]
    frames: Sequence[int]


class CopyResult(NamedTuple):
    job_id: int
    seconds: float
    error: str | None = None


class TransferHandler(ABC):
    """Copies blocks between `pages` and `pool`. Only the thread that runs the model calls it.

    `load` and `store` return at once. Their copies start after all device work that this thread
    has enqueued so far. Jobs may end in any order, and each is reported by `poll` exactly once,
    when it has stopped touching memory, whether it succeeded or not. If `load` or `store` raises,
    the job must not have started.
    """

    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        self.pages = pages
        self.pool = pool

    @abstractmethod
    def load(self, job_id: int, copies: Sequence[Copy]) -> None:
        """Start copying from the pool to the device."""

    @abstractmethod
    def store(self, job_id: int, copies: Sequence[Copy]) -> None:
        """Start copying from the device to the pool."""

    @abstractmethod
    def poll(self) -> list[CopyResult]:
        """The jobs that have ended since the last call. Never blocks."""

    def load_in_step(self, copies: Sequence[Copy]) -> Callable[[], float | None]:
        """Load before any device work that this thread enqueues later. `poll` does not report it.

        Returns a function that gives the seconds it took, or None while it still reads the pool.
        If an override raises, it must have stopped touching memory, and this method takes over.
        """
        import torch

        started = time.perf_counter()
        for group, block_ids, frames in copies:
            count, regions = self.pool.block_frames[group], self.pages.regions[group]
            widths = [region.shape[1] for region in regions]
            for number, block in enumerate(block_ids):
                staged = self.pool.frames[list(frames[number * count : (number + 1) * count])]
                parts = staged.view(-1)[: sum(widths)].split(widths)
                with torch.inference_mode():  # vLLM may have made its cache in this mode.
                    for region, part in zip(regions, parts, strict=True):
                        region[block].copy_(part)
        seconds = time.perf_counter() - started
        return lambda: seconds

    def pin(self, span: range) -> None:  # noqa: B027
        """Make one of `pool.deferred_spans` ready for copies, as `__init__` did `start_spans`.

        This alone is called on another thread, while no job runs. If it raises, the plain torch
        handler takes over.
        """

    def _pin_in_steps(self, span: range) -> Iterator[None]:
        """`pin`, yielding wherever the caller may rest."""
        self.pin(span)
        yield

    def shutdown(self) -> None:  # noqa: B027
        """Free threads and driver resources."""
