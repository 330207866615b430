"""Runs the tier orders of one worker, on its own shard."""

from collections.abc import Callable, Sequence
from functools import partial

from ... import storage
from ...cache.groups import KVLayout
from ...config import Settings
from ...jobs import JobEnd, Report
from ...storage.access import TierAccess
from ...storage.adapters import AdapterFingerprints
from ...storage.format.catalog import Catalog, Namespace
from ...storage.pool_bytes import PoolBytes
from ...storage.runner import Ending, TierRunner
from ...storage.tier import Tier
from ...storage.work import Holdings, Lane, Progress
from ...tiering.tasks import TierDetail, TierOrder
from ..messages import Orders
from .identity import locate_adapter

_FLUSH_TIMEOUT_S = 10.0


class TierWorker:
    def __init__(
        self,
        tiers: Sequence[Tier],
        layout: KVLayout,
        pool: PoolBytes,
        chunk_bytes: int,
        identify: Callable[[], Namespace | None],
        settings: Settings,
        clock: Callable[[], float],
    ) -> None:
        self._layout = layout
        self._pool = pool
        self._chunk_bytes = chunk_bytes
        self._groups = [group for group, size in enumerate(pool.block_bytes) if size]
        self._identify = identify
        self._settings = settings
        self._clock = clock
        self._adapters = AdapterFingerprints(locate_adapter)
        self._runners = [TierRunner(t, storage.label(n, t), clock) for n, t in enumerate(tiers)]
        self._reports: list[Report] = []
        for runner in self._runners:
            runner.open()
        self._namespace = identify()

    def start(self, orders: Orders) -> None:
        if orders.weights_may_differ:
            self._namespace = self._identify()
        for order in orders.tier_orders:
            if not order.task.concerns(self._groups):
                self._reports.append(Report(order.job_id, JobEnd.DONE))
            elif self._namespace is None:
                self._reports.append(Report(order.job_id, JobEnd.FAILED))
            else:
                lane, runner = order.task.lane, self._runners[order.tier]
                settings = self._settings
                timeout = (
                    settings.probe_timeout_s if lane is Lane.PROBE else settings.transfer_timeout_s
                )
                # Bound now: a write that is still queued at a reset holds the old weights' KV.
                work = partial(self._run, order, runner.tier, self._namespace)
                runner.submit(order.job_id, lane, work, timeout)

    def _run(
        self,
        order: TierOrder,
        tier: Tier,
        namespace: Namespace,
        progress: Progress,
        go_on: Callable[[], bool],
    ) -> Holdings | None:
        """On one of the runner's threads."""
        adapter = self._adapters.of(order.adapter)
        if adapter is None:  # Its files have changed, so it has no keys.
            order.task.give_up(progress)
            return None
        catalog = Catalog(self._layout, tier, self._chunk_bytes, namespace, adapter, order.keys)
        return order.task.run(TierAccess(tier, catalog, self._pool, progress, go_on))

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
