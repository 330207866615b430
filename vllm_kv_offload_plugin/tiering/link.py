"""The scheduler half's link to one tier. It keeps no index of what the tier holds."""

from typing import NamedTuple, Protocol

from ..cache.costs import Rate
from ..cache.keys import Keys
from ..jobs import Job, JobTable, Report
from ..observe import metrics
from ..storage.work import Adapter
from .tasks import Task, TierDetail, TierOrder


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


class TierLink:
    """Sends the tier its jobs, and learns from their reports how it is doing."""

    def __init__(
        self, traits: TierTraits, jobs: JobTable, tally: metrics.Tally, outbox: list[TierOrder]
    ) -> None:
        self.traits = traits
        self.is_up = True
        self.read_rate = Rate(memory=0.98)
        """In frames a second."""
        self._jobs = jobs
        self._tally = tally
        self._outbox = outbox
        self._set(metrics.TIER_UP, 1)
        for counter in (*metrics.TIER_READ, *metrics.TIER_WRITE, *metrics.TIER_FAULTS):
            self.count(counter, 0)  # So that its first increase shows in a rate.

    def send(self, job: "TierJob", keys: Keys, adapter: Adapter | None, task: Task) -> None:
        order = TierOrder(self._jobs.add(job), self.traits.position, keys, adapter, task)
        self._outbox.append(order)

    def count(self, counter: str, amount: float = 1) -> None:
        self._tally.add(metrics.series(counter, self.traits.label), amount)

    def _set(self, gauge: str, value: float) -> None:
        self._tally.set(metrics.series(gauge, self.traits.label), value)

    def ended(self, job: "TierJob", success: bool, traffic: metrics.TierTraffic | None) -> None:
        if job.details:
            self.is_up = all(detail.is_up for detail in job.details)
            self._set(metrics.TIER_UP, int(self.is_up))
        if usage := next((d.progress.usage for d in job.details if d.progress.usage), None):
            self._set(metrics.TIER_USED_BYTES, usage[0])
            self._set(metrics.TIER_CAPACITY_BYTES, usage[1])
        if bad := sum(detail.progress.bad_records for detail in job.details):
            self.count(metrics.TIER_BAD_RECORDS, bad)
        if not success:
            self.count(metrics.TIER_FAILURES)
        if traffic and job.size:
            self.count(traffic.total_bytes, job.size)
            self.count(traffic.total_seconds, sum(job.seconds))


class Room(Protocol):
    """The frames that a job reads or fills."""

    def quarantine(self) -> None: ...
    def end_quarantine(self) -> None: ...


class TierJob(Job):
    """The scheduler half's part of a job. It gathers the workers' details."""

    def __init__(self, tier: TierLink) -> None:
        self.tier = tier
        self.details: list[TierDetail] = []
        self.size = 0
        self.seconds: list[float] = []

    def note(self, report: Report) -> None:
        if report.detail is not None:
            self.details.append(report.detail)
            self.size += report.size
            self.seconds.append(report.seconds)
