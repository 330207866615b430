"""Runs the tier orders of one worker, on its own shard."""

from collections.abc import Callable, Sequence
from functools import partial

from ... import storage
from ...cache.groups import KVLayout
from ...config import Settings
from ...storage.adapters import AdapterFingerprints
from ...storage.catalog import Catalog, Namespace, span_chunks
from ...storage.labels import write_label
from ...storage.mover import Mover, Progress
from ...storage.probe import Holdings, probe
from ...storage.runner import Ending, Lane, TierRunner
from ...storage.tier import Tier
from ..messages import Orders, Outcome, Report
from .identity import locate_adapter
from .orders import Audit, Probe, Read, TierDetail, TierOrder, Write

_FLUSH_TIMEOUT_S = 10.0
_LANES = {Probe: Lane.PROBE, Read: Lane.READ, Write: Lane.WRITE, Audit: Lane.READ}


class TierWorker:
    def __init__(
        self,
        tiers: Sequence[Tier],
        layout: KVLayout,
        mover: Mover,
        identify: Callable[[], Namespace | None],
        settings: Settings,
        clock: Callable[[], float],
    ) -> None:
        self._layout = layout
        self._mover = mover
        self._groups = [group for group, size in enumerate(mover.block_bytes) if size]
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
            task = order.task
            if isinstance(task, Read) and task.part.group not in self._groups:
                self._reports.append(Report(order.job_id, Outcome.DONE))
            elif self._namespace is None:
                self._reports.append(Report(order.job_id, Outcome.FAILED))
            else:
                lane, runner = _LANES[type(task)], self._runners[order.tier]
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
        adapter, task = self._adapters.of(order.adapter), order.task
        if adapter is None:  # Its files have changed, so it has no keys.
            progress.dropped_records = 1
            progress.missing = range(len(task.names)) if isinstance(task, Audit) else ()
            return None
        span = span_chunks(self._layout, tier.record_tokens)
        catalog = Catalog(self._layout, span, namespace, adapter, order.keys)
        if isinstance(task, Probe):
            return probe(tier, catalog, self._groups, *task)
        if isinstance(task, Read):
            self._mover.read(tier, catalog, task.part, progress, go_on)
        elif isinstance(task, Audit):
            own = {
                n: catalog.key(*name)
                for n, name in enumerate(task.names)
                if name[0] in self._groups
            }
            present = tier.contains(list(own.values())) if own else []
            progress.missing = [n for n, there in zip(own, present, strict=True) if not there]
        else:
            parts = [part for part in task.parts if part.group in self._groups]
            self._mover.write(tier, catalog, parts, task.used_ns, progress, go_on)
            if namespace.label and not progress.dropped_records:
                write_label(tier, namespace.model, namespace.label, task.used_ns)
            progress.usage = tier.usage() if progress.size else None
        return None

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
        return Report(ending.job_id, Outcome.LATE)
    outcome = (
        Outcome.DONE if ending.success else Outcome.STALLED if ending.stuck else Outcome.FAILED
    )
    detail = TierDetail(ending.progress, ending.value, ending.is_up)
    return Report(ending.job_id, outcome, ending.progress.size, ending.seconds, detail)
