"""Runs one tier's jobs on threads, with deadlines. Only one thread calls it."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ..config import ConfigError
from ..jobs import JobEnd, Report
from ..logs import logger
from .expiry import Expiry
from .format.record import KEY_BYTES
from .health import Health, describe
from .threads import Threads
from .tier import Tier
from .work import Lane, Progress, TierDetail

# Only a tier that hangs takes this long: one that is down says so sooner.
OPEN_TIMEOUT_S = 60.0
# The first probes find every cache cold, on a host that is still busy with the start.
_FIRST_PROBE_PATIENCE = 8
# A busy host can make one probe late. Several in a row mean that the tier is slow.
_LATE_PROBES_TOLERATED = 3
# Writes give way to reads, but not for so long that constant reading starves them.
_WRITE_YIELD_S = 0.05
_THREAD_COUNTS = {Lane.PROBE: 8, Lane.READ: 8, Lane.WRITE: 4}

Work = Callable[[Progress, Callable[[], bool]], Any]
"""Gets its progress, and a function to ask between batches whether it should go on."""


@dataclass(slots=True)
class _Job:
    lane: Lane
    timeout_s: float
    deadline: float
    """Moves on with each batch: only a job that makes no progress counts as stuck."""
    future: Future[Any] = field(init=False)
    progress: Progress = field(default_factory=Progress)
    started_at: float = 0.0
    ended_at: float = 0.0
    stuck: bool = False


class TierRunner:
    def __init__(
        self,
        tier: Tier,
        name: str,
        clock: Callable[[], float],
        on_end: Callable[[], None] | None = None,
    ) -> None:
        self.tier, self._on_end = tier, on_end
        self._expiry = Expiry(tier, name)
        self._name = name
        self._clock = clock
        self._threads = {lane: Threads(lane.value, n) for lane, n in _THREAD_COUNTS.items()}
        reads = Health(f"Reads from KV tier {name}")
        writes = Health(f"Writes to KV tier {name}")
        self._health = {Lane.PROBE: reads, Lane.READ: reads, Lane.WRITE: writes}
        self._jobs: dict[int, _Job] = {}
        self._refused: list[Report] = []
        self._late_probes = 0
        self._probe_patience = _FIRST_PROBE_PATIENCE
        self._busy_until = dict.fromkeys(Lane, 0.0)
        self._reading: set[int] = set()
        self._no_reads = threading.Event()
        self._no_reads.set()
        self._opening, self._is_open = threading.Lock(), False

    def open(self) -> bool:
        """Returns whether it did. Waits for an answer, so that no request pays for a connection."""

        def warm_up() -> None:
            self._ensure_open()
            if self.tier.settings.reads:
                self.tier.contains([bytes(KEY_BYTES)])

        try:
            self._threads[Lane.PROBE].submit(warm_up).result(OPEN_TIMEOUT_S)
        except ConfigError:
            raise
        except Exception as error:  # A server that is down now may be up later.
            logger.warning(
                "KV tier %s can't be reached, and will be used once it can: %s",
                self._name,
                describe(error, self.tier.secrets),
            )
        return self._is_open

    def _ensure_open(self) -> None:
        """Each job tries again until it has worked. A failure backs off like any other."""
        if not self._is_open:
            with self._opening:
                if not self._is_open:
                    self.tier.open()
                    self._is_open = True
                    self._expiry.start()

    def submit(self, job_id: int, lane: Lane, work: Work, timeout_s: float) -> None:
        now = self._clock()
        timeout_s *= self._probe_patience if lane is Lane.PROBE else 1
        job = _Job(lane, timeout_s, now + timeout_s)
        if not self._health[lane].allows(now):
            self._refused.append(self._report(job_id, job, JobEnd.FAILED))
            return
        if lane is Lane.READ:
            self._reading.add(job_id)
            self._no_reads.clear()
        self._jobs[job_id] = job
        job.future = self._threads[lane].submit(
            lambda: self._run(job_id, job, work, now + timeout_s)
        )
        if on_end := self._on_end:
            job.future.add_done_callback(lambda _: on_end())

    def _run(self, job_id: int, job: _Job, work: Work, stop_at: float) -> Any:
        def go_on() -> bool:
            if job.lane is Lane.WRITE:
                self._yield_to_reads()
            now = self._clock()
            job.deadline = now + job.timeout_s
            return now < stop_at and not job.stuck

        job.started_at = self._clock()
        job.deadline = job.started_at + job.timeout_s
        try:
            self._ensure_open()
            return work(job.progress, go_on)
        finally:
            job.ended_at = self._clock()
            self._end_read(job_id)

    def _yield_to_reads(self) -> None:
        self._no_reads.wait(_WRITE_YIELD_S)

    def _end_read(self, job_id: int) -> None:
        self._reading.discard(job_id)
        if not self._reading:
            self._no_reads.set()

    @property
    def is_idle(self) -> bool:
        return not self._jobs and not self._refused

    @property
    def is_awaited(self) -> bool:
        """Whether a probe or a read is under way."""
        jobs = self._jobs.values()
        return any(j.lane is not Lane.WRITE and not (j.stuck or j.future.done()) for j in jobs)

    def poll(self) -> Iterator[Report]:
        refused, self._refused = self._refused, []
        yield from refused
        now = self._clock()
        for job_id, job in list(self._jobs.items()):
            if job.future.done():
                del self._jobs[job_id]
                yield Report(job_id, JobEnd.LATE) if job.stuck else self._ended(job_id, job)
            elif job.deadline <= now and not job.stuck and not self._is_in_a_burst(job, now):
                yield self._overdue(job_id, job, now)

    def _is_in_a_burst(self, job: _Job, now: float) -> bool:
        """A probe that only queues behind others, which are being answered, is not late."""
        is_queued = job.lane is Lane.PROBE and not job.future.running()
        return is_queued and now < self._busy_until[Lane.PROBE] + job.timeout_s

    def _ended(self, job_id: int, job: _Job) -> Report:
        health = self._health[job.lane]
        if error := job.future.exception():
            health.failed(job.ended_at, describe(error, self.tier.secrets))
            return self._report(job_id, job, JobEnd.FAILED)
        # A write that found all its records there says nothing of whether the tier takes new ones.
        if job.lane is not Lane.WRITE or job.progress.size:
            health.succeeded()
        if job.lane is Lane.PROBE:
            self._late_probes, self._probe_patience = 0, 1
        # Jobs overlap. Count each moment once, so that bytes over seconds is the tier's rate.
        seconds = max(job.ended_at - max(job.started_at, self._busy_until[job.lane]), 0.0)
        self._busy_until[job.lane] = max(job.ended_at, self._busy_until[job.lane])
        return self._report(job_id, job, JobEnd.DONE, seconds)

    def _overdue(self, job_id: int, job: _Job, now: float) -> Report:
        self._end_read(job_id)
        never_started = job.future.cancel()
        if job.lane is Lane.PROBE:
            self._late_probes, self._probe_patience = self._late_probes + 1, 1
            if self._late_probes >= _LATE_PROBES_TOLERATED:
                cause = f"no answer within probe_timeout_s ({job.timeout_s:g} s)"
                self._health[job.lane].failed(now, cause)
        elif not never_started:
            cause = f"no progress within transfer_timeout_s ({job.timeout_s:g} s)"
            self._health[job.lane].failed(now, cause)
            job.stuck = True
            return self._report(job_id, job, JobEnd.STALLED)
        del self._jobs[job_id]  # It touches no frame, so it can be forgotten.
        return self._report(job_id, job, JobEnd.FAILED)

    def _report(self, job_id: int, job: _Job, end: JobEnd, seconds: float = 0.0) -> Report:
        progress = Progress() if job.stuck else job.progress
        found = job.future.result() if end is JobEnd.DONE else None
        is_up = all(health.is_up for health in self._health.values())
        return Report(job_id, end, progress.size, seconds, TierDetail(progress, found, is_up))

    def close(self, flush_s: float) -> bool:
        """Let writes finish for so long. Returns whether no job touches the pool any more."""
        flush_until = self._clock() + flush_s
        self._expiry.stop()
        for job in self._jobs.values():
            if job.lane is not Lane.WRITE:
                job.future.cancel()
                job.stuck = True
        while not (quiet := all(job.future.done() for job in self._jobs.values())):
            if self._clock() >= flush_until:
                writes = [job for job in self._jobs.values() if job.lane is Lane.WRITE]
                if lost := sum(not job.future.done() for job in writes):
                    logger.warning(
                        "KV tier %s was not flushed in time. %d writes are lost.", self._name, lost
                    )
                break
            time.sleep(0.005)
        for job in self._jobs.values():
            job.future.cancel()
            job.stuck = True
        for threads in self._threads.values():
            threads.close()
        if quiet:
            self.tier.close()
        return quiet
