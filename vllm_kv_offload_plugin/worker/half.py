"""The worker half: runs the scheduler half's orders on one rank, and reports how they ended."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..config import Settings
from ..handlers.background import BackgroundPinning
from ..handlers.handler import Copy, TransferHandler
from ..handlers.pages import DevicePages
from ..handlers.plain import TorchHandler
from ..jobs import JobEnd, Report
from ..logs import ThrottledWarning, logger
from ..messages import POOL_JOB, Orders, Reports
from .checks import Checks
from .ranks import Share
from .tiers import TierWorker

# An empty step takes about 2 ms. Waiting in one saves another, and leaves the GIL to the jobs.
_LINGER_POLL_S = 0.0002
_LINGER_POLLS = 16


@dataclass(slots=True)
class _Running:
    request_id: str | None
    """The request that waits for a load."""
    is_load: bool
    size: int
    deadline: float


class _InStep(NamedTuple):
    """A load that the model's own work waits for. So it needs no deadline of ours."""

    job_id: int
    size: int
    seconds: Callable[[], float | None]


class WorkerHalf:
    def __init__(
        self,
        pages: DevicePages,
        share: Share,
        handler: TransferHandler | None,
        tiers: TierWorker | None,
        checks: Checks,
        settings: Settings,
        clock: Callable[[], float],
    ) -> None:
        self._block_bytes = pages.block_bytes
        self._share = share
        self._handler = handler
        self._tiers = tiers
        self.checks = checks
        self._timeout_s = settings.transfer_timeout_s
        self._clock = clock
        self._running: dict[int, _Running] = {}  # In the order of their deadlines.
        self._stalled: set[int] = set()
        self._reports: list[Report] = []
        self._in_step: list[_InStep] = []
        self._ended_loads: dict[str, bool] = {}
        self._warn = ThrottledWarning()
        self._pinning: BackgroundPinning | None = None
        if settings.async_init and handler:
            self._pinning = BackgroundPinning(
                handler, share.placement, settings.async_init_pin_pace
            )
        elif settings.async_init:
            self._reports.append(Report(POOL_JOB, JobEnd.DONE))

    def start_pinning(self) -> None:
        if self._pinning:
            self._pinning.start()

    def _end_pinning(self, error: Exception | None) -> None:
        assert self._handler is not None
        if error is not None:
            logger.warning("Using slower, plain torch copies for KV: %s.", error)
            self._handler.shutdown()  # Its successor was proven at start.
            self._handler = TorchHandler(self._handler.pages, self._handler.pool)
        self._pinning = None
        self._reports.append(Report(POOL_JOB, JobEnd.DONE))

    def start_loads(self, orders: Orders) -> None:
        for job_id, request_id, copies, is_in_step in orders.loads:
            if copies is None:
                self._report(Report(job_id, JobEnd.FAILED), request_id)
            elif is_in_step:
                self._load_in_step(job_id, copies)
            else:
                self._start(job_id, copies, request_id, is_load=True)

    def _load_in_step(self, job_id: int, copies: Sequence[Copy]) -> None:
        """This must not fail: vLLM's GPU runner can't take back a step that has read bad KV."""
        if not (copies := self._own(copies)):
            self._reports.append(Report(job_id, JobEnd.DONE))
            return
        assert self._handler is not None
        try:
            seconds = self._handler.load_in_step(copies)
        except Exception as error:
            self._warn("A KV load failed, and is repeated with plain torch copies: %r", error)
            seconds = TransferHandler.load_in_step(self._handler, copies)
        self._in_step.append(_InStep(job_id, self._size(copies), seconds))

    def _own(self, copies: Sequence[Copy]) -> list[Copy]:
        """A pipeline stage may have no layer of some groups."""
        return [copy for copy in copies if self._block_bytes[copy.group]]

    def _size(self, copies: Sequence[Copy]) -> int:
        return sum(len(copy.block_ids) * self._block_bytes[copy.group] for copy in copies)

    def start_tier_jobs(self, orders: Orders) -> None:
        self._reports += self.checks.run(orders.checks)
        if self._tiers is not None:
            self._tiers.start(orders)

    def start_stores(self, orders: Orders) -> None:
        if orders.stores:
            self.checks.before_stores()
        for job_id, copies in orders.stores:
            self._start(job_id, copies if self._share.stores else [], None, is_load=False)

    def linger(self) -> None:
        """Give the jobs that requests wait for a few milliseconds to end within this step."""
        for _ in range(_LINGER_POLLS):
            self._collect()
            is_loading = any(job.is_load for job in self._running.values())
            if self._ended_loads or not (is_loading or (self._tiers and self._tiers.is_awaited)):
                return
            time.sleep(_LINGER_POLL_S)

    def _start(
        self, job_id: int, copies: Sequence[Copy], request_id: str | None, *, is_load: bool
    ) -> None:
        if not (copies := self._own(copies)):
            self._report(Report(job_id, JobEnd.DONE), request_id)
            return
        assert self._handler is not None
        submit = self._handler.load if is_load else self._handler.store
        try:
            submit(job_id, copies)
        except Exception as error:  # A failed copy is a miss, whatever the cause.
            self._warn("A KV copy could not be started, and counts as a miss: %r", error)
            self._report(Report(job_id, JobEnd.FAILED), request_id)
            return
        deadline = self._clock() + self._timeout_s
        self._running[job_id] = _Running(request_id, is_load, self._size(copies), deadline)

    def _report(self, report: Report, request_id: str | None) -> None:
        self._reports.append(report)
        if request_id is not None:
            self._ended_loads[request_id] = report.end is JobEnd.DONE

    def _collect(self) -> None:
        if self._handler is None:
            return
        while self._in_step and (seconds := self._in_step[0].seconds()) is not None:
            job_id, size, _ = self._in_step.pop(0)
            self._reports.append(Report(job_id, JobEnd.DONE, size, seconds))
        now = self._clock()  # Before the poll: a job that ends meanwhile is not late.
        for job_id, seconds, error in self._handler.poll():
            job = self._running.pop(job_id, None)
            if job is None:
                self._stalled.remove(job_id)
                self._report(Report(job_id, JobEnd.LATE), None)
            elif error is None:
                self._report(Report(job_id, JobEnd.DONE, job.size, seconds), job.request_id)
            else:
                self._warn("A KV copy failed, and counts as a miss: %s", error)
                self._report(Report(job_id, JobEnd.FAILED), job.request_id)
        while self._running and next(iter(self._running.values())).deadline <= now:
            job_id = next(iter(self._running))
            self._stalled.add(job_id)
            self._report(Report(job_id, JobEnd.STALLED), self._running.pop(job_id).request_id)
            self._warn(
                "A KV copy has not ended after transfer_timeout_s (%g s). It counts as a miss, and "
                "its memory stays out of use until it ends. Check the device.",
                self._timeout_s,
            )

    def take_ended_loads(self) -> dict[str, bool]:
        """The requests whose loads have ended, and whether each has succeeded."""
        if self._running or self._stalled or self._in_step:
            self._collect()
        loads, self._ended_loads = self._ended_loads, {}
        return loads

    def take_reports(self) -> Reports | None:
        """Follows `take_ended_loads`, so that a load's report travels with its result."""
        if self._pinning and self._pinning.is_done:
            self._end_pinning(self._pinning.error)
        if self._tiers is not None:
            self._reports += self._tiers.take_reports()
        changed = self.checks.end_step()
        if not (self._reports or changed):
            return None
        reports, self._reports = self._reports, []
        return Reports(reports, changed)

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
