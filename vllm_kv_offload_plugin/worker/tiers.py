"""Runs the tier orders of one worker, on its own shard."""

from collections.abc import Callable, Sequence

from .. import storage
from ..cache.groups import KVLayout
from ..config import Settings
from ..jobs import JobEnd, Report
from ..messages import Orders
from ..storage.access import RecordLayout
from ..storage.tier import Tier
from ..storage.work import Lane
from ..tiering.tasks import TierOrder
from .helper.jobs import SWITCHED_OFF, HelperJobs, runs_apart
from .naming import Fingerprints, Naming
from .tier_jobs import FLUSH_TIMEOUT_S, Jobs, TierJobs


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
        pool_fd: int | None = None,
    ) -> None:
        """`groups` are those of which this worker has layers. Helpers map `pool_fd`."""
        self._groups = groups
        self._naming = naming
        self._settings = settings
        self._clock = clock
        self._jobs: list[Jobs] = [
            HelperJobs(tier, storage.label(n, tier), layout, pool_fd)
            if pool_fd is not None and runs_apart(tier)
            else TierJobs(tier, storage.label(n, tier), layout, clock)
            for n, tier in enumerate(tiers)
        ]
        self._reports: list[Report] = []
        for jobs in self._jobs:
            jobs.open()
        self._use(naming.first_layouts())
        self._unnamed: dict[int, list[TierOrder]] = {}
        """The orders that wait for the other ranks' part of each fingerprint job."""

    def _use(self, layouts: Sequence[RecordLayout]) -> None:
        self._has_names = bool(layouts)
        for jobs in self._jobs:
            jobs.use(layouts)

    def start(self, orders: Orders) -> None:
        if self._unnamed:
            self._unnamed[max(self._unnamed)] += orders.tier_orders
        elif orders.tier_orders:
            self._submit_all(orders.tier_orders)

    def hold_orders(self, job_id: int) -> None:
        self._unnamed[job_id] = []

    def rename(self, job_id: int, fingerprints: Fingerprints) -> None:
        self._use(self._naming.layouts_for(fingerprints))
        self._submit_all(self._unnamed.pop(job_id))

    def _submit_all(self, orders: Sequence[TierOrder]) -> None:
        for order in orders:
            self._submit(order)
        for jobs in self._jobs:
            jobs.flush()

    def _submit(self, order: TierOrder) -> None:
        if not (self._jobs and order.task.concerns(self._groups)):
            self._reports.append(Report(order.job_id, JobEnd.DONE))
        elif not self._has_names:
            self._reports.append(Report(order.job_id, JobEnd.FAILED, detail=SWITCHED_OFF))
        else:
            lane, s = order.task.lane, self._settings
            timeout = s.probe_timeout_s if lane is Lane.PROBE else s.transfer_timeout_s
            self._jobs[order.tier].submit(order, timeout)

    @property
    def is_awaited(self) -> bool:
        return any(jobs.is_awaited for jobs in self._jobs)

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        for jobs in self._jobs:
            if not jobs.is_idle:
                reports += jobs.poll()
        return reports

    def shutdown(self) -> bool:
        """Returns whether no job touches the pool any more."""
        deadline = self._clock() + FLUSH_TIMEOUT_S
        return all([jobs.close(max(deadline - self._clock(), 0)) for jobs in self._jobs])  # noqa: C419
