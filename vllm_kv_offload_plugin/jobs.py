"""Jobs in flight. Each has an id of its own, and ends when every worker has reported on it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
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


class Job(ABC):
    @abstractmethod
    def finish(self, success: bool) -> None:
        """Every worker has reported. Called once."""

    def quarantine(self) -> None:  # noqa: B027
        """A worker's part is stuck: keep what it may touch from reuse. Precedes `finish`."""

    def end_quarantine(self) -> None:  # noqa: B027
        """The stuck parts have ended after all. Follows `finish`."""

    def note(self, report: Report) -> None:  # noqa: B027
        """One worker has reported. Precedes `finish`."""


@dataclass(slots=True)
class _Entry:
    job: Job
    unreported: int
    stuck: int = 0
    success: bool = True
    quarantined: bool = False


class JobTable:
    """vLLM merges workers' reports within one step only, so they are counted here."""

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count
        self._ids = count()
        self._entries: dict[int, _Entry] = {}
        self.unfinished = 0

    def add(self, job: Job, job_id: int | None = None) -> int:
        job_id = next(self._ids) if job_id is None else job_id
        self._entries[job_id] = _Entry(job, self._worker_count)
        self.unfinished += 1
        return job_id

    def record(self, reports: Iterable[Report]) -> None:
        for report in reports:
            entry = self._entries[report.job_id]
            if report.end is JobEnd.LATE:
                entry.stuck -= 1
            else:
                entry.job.note(report)
                self._count(entry, report.end)
            if not entry.unreported and not entry.stuck:
                del self._entries[report.job_id]
                if entry.quarantined:
                    entry.job.end_quarantine()

    def _count(self, entry: _Entry, end: JobEnd) -> None:
        entry.success &= end is JobEnd.DONE
        if end is JobEnd.STALLED:
            entry.stuck += 1
            if not entry.quarantined:
                entry.quarantined = True
                entry.job.quarantine()
        entry.unreported -= 1
        if not entry.unreported:
            self.unfinished -= 1
            entry.job.finish(entry.success)
