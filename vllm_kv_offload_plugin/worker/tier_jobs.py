"""Runs one worker's orders for one tier, on threads of this process."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

from ..cache.groups import KVLayout
from ..jobs import Report
from ..storage.access import RecordLayout, Store, TierAccess
from ..storage.runner import TierRunner
from ..storage.tier import Tier
from ..storage.work import Holdings, Progress
from ..tiering.tasks import TierOrder

FLUSH_TIMEOUT_S = 10.0


class Jobs(Protocol):
    """`TierJobs`, here or in a helper process."""

    def open(self) -> bool:
        """Returns whether the tier has answered."""

    def use(self, layouts: Sequence[RecordLayout]) -> None:
        """For later orders. A write that is still queued holds the KV of the earlier weights."""

    def submit(self, order: TierOrder, timeout_s: float) -> None: ...

    def flush(self) -> None:
        """Call it after a step's last `submit`."""

    def poll(self) -> Iterable[Report]: ...

    @property
    def is_idle(self) -> bool: ...

    @property
    def is_awaited(self) -> bool:
        """Whether a probe or a read is under way."""

    def close(self, flush_s: float) -> bool:
        """Let writes finish for so long. Returns whether no job touches the pool any more."""


class TierJobs:
    def __init__(
        self,
        tier: Tier,
        name: str,
        layout: KVLayout,
        clock: Callable[[], float],
        on_end: Callable[[], None] | None = None,
    ) -> None:
        """`on_end` is called, on any thread, when `poll` has something new."""
        self._store, self._runner = Store(tier, layout), TierRunner(tier, name, clock, on_end)
        self._layouts: Sequence[RecordLayout] = ()
        self.open, self.poll, self.close = self._runner.open, self._runner.poll, self._runner.close

    def use(self, layouts: Sequence[RecordLayout]) -> None:
        self._layouts = layouts

    def submit(self, order: TierOrder, timeout_s: float) -> None:
        work = partial(self._run, order, self._layouts)
        self._runner.submit(order.job_id, order.task.lane, work, timeout_s)

    def flush(self) -> None:
        pass

    def _run(
        self,
        order: TierOrder,
        layouts: Sequence[RecordLayout],
        progress: Progress,
        go_on: Callable[[], bool],
    ) -> Holdings | None:
        access = TierAccess(self._store, layouts, order.keys, progress, go_on, order.author)
        return order.task.run(access)

    @property
    def is_idle(self) -> bool:
        return self._runner.is_idle

    @property
    def is_awaited(self) -> bool:
        return self._runner.is_awaited
