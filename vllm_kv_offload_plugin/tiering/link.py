"""The scheduler half's link to one tier. It keeps no index of what the tier holds."""

from collections.abc import Callable
from typing import NamedTuple

from ..cache.authors import NOBODY
from ..cache.forecast.costs import Rate
from ..cache.keys import Keys
from ..jobs import Job, JobTable, OnStuck
from ..observe import metrics
from ..storage.work import TierDetail
from .request import Owner
from .tasks import Read, Task, TierOrder, Write


class TierTraits(NamedTuple):
    position: int
    label: str
    reads: bool
    writes: bool
    locality: str | None
    span: int
    """The chunks in a full plain record."""
    pack_chunks: int
    write_bytes_per_day: int | None
    is_costly: bool
    """Whether each request to it costs much time or money."""
    announces: bool
    """Whether KV events are published for it."""


class Ended(NamedTuple):
    """How a tier's job has ended, over all ranks."""

    success: bool
    is_stuck: bool
    details: list[TierDetail]
    size: int
    seconds: float
    """Of the slowest rank."""


_TRAFFIC = {Read: metrics.TIER_READ, Write: metrics.TIER_WRITE}


class TierLink:
    """Sends the tier its jobs, and learns from their reports how it is doing."""

    def __init__(
        self, traits: TierTraits, jobs: JobTable, tally: metrics.Tally, outbox: list[TierOrder]
    ) -> None:
        self.traits = traits
        self.read_rate = Rate(memory=0.98)
        """In frames a second."""
        self._jobs = jobs
        self._tally = tally
        self._outbox = outbox
        self._set(metrics.TIER_UP, 1)

    def send(
        self,
        owner: Owner | None,
        task: Task,
        then: Callable[[Ended], None],
        on_stuck: OnStuck | None = None,
    ) -> None:
        job_id = self._jobs.add(lambda job: then(self._learn_from(job, task)), on_stuck)
        keys, author = (owner.keys, owner.context.author) if owner else (Keys(), NOBODY)
        self._outbox.append(TierOrder(job_id, self.traits.position, keys, task, author))

    def count(self, counter: str, amount: float = 1) -> None:
        self._tally.add(metrics.series(counter, self.traits.label), amount)

    def _set(self, gauge: str, value: float) -> None:
        self._tally.set(metrics.series(gauge, self.traits.label), value)

    def _learn_from(self, job: Job, task: Task) -> Ended:
        reports = [report for report in job.reports if report.detail is not None]
        details, seconds = [r.detail for r in reports], [r.seconds for r in reports]
        size = sum(report.size for report in reports)
        if details:
            self._set(metrics.TIER_UP, int(all(detail.is_up for detail in details)))
        if usage := next((d.progress.usage for d in details if d.progress.usage), None):
            self._set(metrics.TIER_USED_BYTES, usage[0])
            self._set(metrics.TIER_CAPACITY_BYTES, usage[1])
        if bad := sum(detail.progress.bad_records for detail in details):
            self.count(metrics.TIER_BAD_RECORDS, bad)
        if not job.success:
            self.count(metrics.TIER_FAILURES)
        if size and (traffic := _TRAFFIC.get(type(task))):
            self.count(traffic.total_bytes, size)
            self.count(traffic.total_seconds, sum(seconds))
        return Ended(job.success, job.stuck > 0, details, size, max(seconds, default=0.0))
