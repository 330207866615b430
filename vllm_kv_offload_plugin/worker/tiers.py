"""Runs the tier orders of one worker, on its own shard."""

from collections.abc import Callable, Sequence
from functools import partial

from .. import storage
from ..cache.groups import KVLayout
from ..config import Settings
from ..jobs import JobEnd, Report
from ..messages import Orders
from ..storage.access import RecordLayout, Store, TierAccess
from ..storage.runner import Ending, TierRunner
from ..storage.tier import Tier
from ..storage.work import Holdings, Lane, Progress
from ..tiering.tasks import TierDetail, TierOrder
from .naming import Fingerprints, Naming

_FLUSH_TIMEOUT_S = 10.0


class TierWorker:
    """Every rank has one, since all weights count. Only one rank of a shared pool has `tiers`."""

    def __init__(
        self,
        tiers: Sequence[Tier],
        layout: KVLayout,
        groups: Sequence[int],
        naming: Naming,
        settings: Settings,
        clock: Callable[[], float],
    ) -> None:
        """`groups` are those of which this worker has layers."""
        self._groups = groups
        self._naming = naming
        self._settings = settings
        self._clock = clock
        self._stores = [Store(tier, layout) for tier in tiers]
        self._runners = [TierRunner(t, storage.label(n, t), clock) for n, t in enumerate(tiers)]
        self._reports: list[Report] = []
        for runner in self._runners:
            runner.open()
        self._layouts = naming.first_layouts()
        self._unnamed: dict[int, list[TierOrder]] = {}
        """The orders that wait for the other ranks' part of each fingerprint job."""

    def start(self, orders: Orders) -> None:
        for order in orders.tier_orders:
            if self._unnamed:
                self._unnamed[max(self._unnamed)].append(order)
            else:
                self._submit(order)

    def hold_orders(self, job_id: int) -> None:
        self._unnamed[job_id] = []

    def rename(self, job_id: int, fingerprints: Fingerprints) -> None:
        self._layouts = self._naming.layouts_for(fingerprints)
        for order in self._unnamed.pop(job_id):
            self._submit(order)

    def _submit(self, order: TierOrder) -> None:
        if not (self._runners and order.task.concerns(self._groups)):
            self._reports.append(Report(order.job_id, JobEnd.DONE))
        elif not self._layouts:
            switched_off = TierDetail(Progress(), None, is_up=False)
            self._reports.append(Report(order.job_id, JobEnd.FAILED, detail=switched_off))
        else:
            lane, s = order.task.lane, self._settings
            timeout = s.probe_timeout_s if lane is Lane.PROBE else s.transfer_timeout_s
            # Bound now: a write that is still queued at a reset holds the old weights' KV.
            work = partial(self._run, order, self._layouts)
            self._runners[order.tier].submit(order.job_id, lane, work, timeout)

    def _run(
        self,
        order: TierOrder,
        layouts: Sequence[RecordLayout],
        progress: Progress,
        go_on: Callable[[], bool],
    ) -> Holdings | None:
        """On one of the runner's threads."""
        store = self._stores[order.tier]
        return order.task.run(TierAccess(store, layouts, order.keys, progress, go_on))

    @property
    def is_awaited(self) -> bool:
        return any(runner.is_awaited for runner in self._runners)

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        for runner in self._runners:
            if not runner.is_idle:
                reports += map(_report, runner.poll())
        return reports

    def shutdown(self) -> bool:
        """Returns whether no job touches the pool any more."""
        deadline = self._clock() + _FLUSH_TIMEOUT_S
        return all([runner.close(deadline) for runner in self._runners])  # noqa: C419


def _report(ending: Ending) -> Report:
    if ending.late:
        return Report(ending.job_id, JobEnd.LATE)
    end = JobEnd.DONE if ending.success else JobEnd.STALLED if ending.stuck else JobEnd.FAILED
    detail = TierDetail(ending.progress, ending.value, ending.is_up)
    return Report(ending.job_id, end, ending.progress.size, ending.seconds, detail)
