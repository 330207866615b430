"""Jobs in flight. Each has an id of its own, and ends when every worker has reported on it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import Any, NamedTuple


class JobEnd(Enum):
    DONE = auto()
    FAILED = auto()
    STALLED = auto()
    """Past its deadline, and may still touch memory. If it ever ends, `LATE` follows."""
    LATE = auto()


class Report(NamedTuple):
    """How one worker's part of a job has ended."""

    job_id: int
    end: JobEnd
    size: int = 0
    seconds: float = 0.0
    detail: Any = None
    """Each kind of job has its own."""


OnStuck = Callable[[], Callable[[], None]]
"""Called when a worker's part is first stuck. Its result is called if all such parts ever end."""


@dataclass(slots=True)
class Job:
    then: Callable[["Job"], None]
    """Called once every worker has reported."""
    on_stuck: OnStuck | None
    reports: list[Report] = field(default_factory=list)
    success: bool = True
    stuck: int = 0
    """How many workers may still touch its memory."""
    when_unstuck: Callable[[], None] | None = None


class JobTable:
    """vLLM merges workers' reports within one step only, so they are counted here."""

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count
        self._ids = count()
        self._jobs: dict[int, Job] = {}
        self.unfinished = 0

    def add(
        self,
        then: Callable[[Job], None],
        on_stuck: OnStuck | None = None,
        job_id: int | None = None,
    ) -> int:
        job_id = next(self._ids) if job_id is None else job_id
        self._jobs[job_id] = Job(then, on_stuck)
        self.unfinished += 1
        return job_id

    def record(self, reports: Iterable[Report]) -> None:
        for report in reports:
            job = self._jobs[report.job_id]
            if report.end is JobEnd.LATE:
                job.stuck -= 1
            else:
                self._count(job, report)
            if len(job.reports) == self._worker_count and not job.stuck:
                del self._jobs[report.job_id]
                if job.when_unstuck:
                    job.when_unstuck()

    def _count(self, job: Job, report: Report) -> None:
        job.reports.append(report)
        job.success &= report.end is JobEnd.DONE
        if report.end is JobEnd.STALLED:
            job.stuck += 1
            if job.on_stuck and not job.when_unstuck:
                job.when_unstuck = job.on_stuck()
        if len(job.reports) == self._worker_count:
            self.unfinished -= 1
            job.then(job)
