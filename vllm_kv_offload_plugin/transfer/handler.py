"""The interface of transfer handlers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
