"""After a reset, has every worker fingerprint its weights, and tells each what all have found."""

from ..jobs import Job, JobTable, Report
from ..storage.format.catalog import Namespace

Ended = list[tuple[int, list[Namespace | None]]]


class FingerprintJob(Job):
    """Workers can't ask each other: pipeline stages are at different steps."""

    def __init__(self, jobs: JobTable, ended: Ended) -> None:
        self.id = jobs.add(self)
        self._ended = ended
        self._by_rank: dict[int, Namespace | None] = {}

    def note(self, report: Report) -> None:
        rank, found = report.detail
        self._by_rank[rank] = found

    def finish(self, success: bool) -> None:
        self._ended.append((self.id, [self._by_rank[rank] for rank in sorted(self._by_rank)]))
