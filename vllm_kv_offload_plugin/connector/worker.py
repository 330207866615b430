"""The worker half: runs the scheduler half's orders on one rank, and reports how they ended."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from ..config import Settings
from ..logs import ThrottledWarning, logger
from ..transfer.background import BackgroundPinning
from ..transfer.handler import Copy, TransferHandler
from ..transfer.pages import DevicePages
from ..transfer.plain import TorchHandler
from .messages import POOL_JOB, Orders, Outcome, Report, Reports
from .ranks import Share
from .tiers.worker import TierWorker

# An empty step takes about 2 ms. Waiting in one saves another, and leaves the GIL to the jobs.
_LINGER_POLL_S = 0.0002
_LINGER_POLLS = 16


@dataclass(slots=True)
class _Running:
    request_id: str | None
    """The request that waits for a load."""
    size: int
    deadline: float


class WorkerHalf:
    def __init__(
        self,
        pages: DevicePages,
        share: Share,
        handler: TransferHandler | None,
        tiers: TierWorker | None,
        settings: Settings,
        clock: Callable[[], float],
    ) -> None:
        self._block_bytes = pages.block_bytes
        self._share = share
        self._handler = handler
        self._tiers = tiers
        self._timeout_s = settings.transfer_timeout_s
        self._clock = clock
        self._running: dict[int, _Running] = {}  # In the order of their deadlines.
        self._stalled: set[int] = set()
        self._reports: list[Report] = []
        self._results = KVConnectorTransferResults()
        self._warn = ThrottledWarning()
        self._pinning: BackgroundPinning | None = None
        if settings.async_init and handler:
            self._pinning = BackgroundPinning(
                handler, share.placement, settings.async_init_pin_pace
            )
        elif settings.async_init:
            self._reports.append(Report(POOL_JOB, Outcome.DONE))

    def start_pinning(self) -> None:
        if self._pinning:
            self._pinning.start()

    def _end_pinning(self, error: Exception | None) -> None:
        assert self._handler is not None
        if error is not None:
            logger.warning("Using slower, plain torch copies for KV: %s.", error)
            self._handler.shutdown()
            self._handler = TorchHandler(self._handler.pages, self._handler.pool)
        self._pinning = None
        self._reports.append(Report(POOL_JOB, Outcome.DONE))

    def start_loads(self, orders: Orders) -> None:
        for job_id, request_id, copies in orders.loads:
            if copies is None:
                self._report(Report(job_id, Outcome.FAILED), request_id)
            else:
                self._start(job_id, copies, request_id)

    def start_tier_jobs(self, orders: Orders) -> None:
        if self._tiers is not None:
            self._tiers.start(orders)
        else:  # It has no KV, or another rank fills and saves the pool that they share.
            self._reports += [Report(order.job_id, Outcome.DONE) for order in orders.tier_orders]

    def start_stores(self, orders: Orders) -> None:
        for job_id, copies in orders.stores:
            self._start(job_id, copies if self._share.stores else [], None)

    def linger(self) -> None:
        """Give the jobs that requests wait for a few milliseconds to end within this step."""
        for _ in range(_LINGER_POLLS):
            self._collect()
            is_loading = any(job.request_id is not None for job in self._running.values())
            if self._results.finished_recving or not (
                is_loading or (self._tiers and self._tiers.is_awaited)
            ):
                return
            time.sleep(_LINGER_POLL_S)

    def _start(self, job_id: int, copies: Sequence[Copy], request_id: str | None) -> None:
        copies = [copy for copy in copies if self._block_bytes[copy.group]]
        if not copies:
            self._report(Report(job_id, Outcome.DONE), request_id)
            return
        assert self._handler is not None
        submit = self._handler.store if request_id is None else self._handler.load
        try:
            submit(job_id, copies)
        except Exception as error:  # A failed copy is a miss, whatever the cause.
            self._warn("A KV copy could not be started, and counts as a miss: %r", error)
            self._report(Report(job_id, Outcome.FAILED), request_id)
            return
        size = sum(len(copy.block_ids) * self._block_bytes[copy.group] for copy in copies)
        self._running[job_id] = _Running(request_id, size, self._clock() + self._timeout_s)

    def _report(self, report: Report, request_id: str | None) -> None:
        self._reports.append(report)
        if request_id is not None:
            self._results.finished_recving.add(request_id)
            if report.outcome is not Outcome.DONE:
                self._results.failed_recving.add(request_id)

    def _collect(self) -> None:
        if self._handler is None:
            return
        now = self._clock()  # Before the poll: a job that ends meanwhile is not late.
        for job_id, seconds, error in self._handler.poll():
            job = self._running.pop(job_id, None)
            if job is None:
                self._stalled.remove(job_id)
                self._report(Report(job_id, Outcome.LATE), None)
            elif error is None:
                self._report(Report(job_id, Outcome.DONE, job.size, seconds), job.request_id)
            else:
                self._warn("A KV copy failed, and counts as a miss: %s", error)
                self._report(Report(job_id, Outcome.FAILED), job.request_id)
        while self._running and next(iter(self._running.values())).deadline <= now:
            job_id = next(iter(self._running))
            self._stalled.add(job_id)
            self._report(Report(job_id, Outcome.STALLED), self._running.pop(job_id).request_id)
            self._warn(
                "A KV copy has not ended after transfer_timeout_s (%g s). It counts as a miss, and "
                "its memory stays out of use until it ends. Check the device.",
                self._timeout_s,
            )

    def take_results(self) -> KVConnectorTransferResults:
        if self._running or self._stalled:
            self._collect()
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_reports(self) -> Reports | None:
        """Follows `take_results`, so that a load's report travels with its result."""
        if self._pinning and self._pinning.is_done:
            self._end_pinning(self._pinning.error)
        if self._tiers is not None:
            self._reports += self._tiers.take_reports()
        if not self._reports:
            return None
        reports, self._reports = self._reports, []
        return Reports(reports)

    def drain(self) -> None:
        """Wait until no copy runs, or each is past its deadline."""
        self._collect()
        while self._running:
            time.sleep(0.001)
            self._collect()
        if self._stalled:
            logger.warning("%d KV copies are stuck, and were not waited for.", len(self._stalled))

    def shutdown(self) -> None:
        self.drain()
        if self._pinning:
            self._pinning.stop()
        if self._handler is not None:
            self._handler.shutdown()
        # A write that is still under way would seal the emptied frames as good KV.
        is_quiet = self._tiers is None or self._tiers.shutdown()
        if is_quiet and self._share.pool is not None:
            self._share.pool.close()
