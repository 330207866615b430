"""Moves one long prompt to a tier and back by the code that a worker runs, checksums included."""

import mmap
import os
import threading
import time
from collections.abc import Sequence
from itertools import count

import numpy as np

from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.keys import Keys
from ..huge_pages import claim_huge_pages
from ..jobs import JobEnd, Report
from ..storage.access import RecordLayout, TierAccess
from ..storage.format.catalog import Namespace
from ..storage.format.grid import pack_chunks
from ..storage.records.pool_bytes import PoolBytes
from ..storage.tier import Tier
from ..storage.work import READ_JOB_BYTES, Lane, Part, Progress
from ..tiering.tasks import Read, Task, TierOrder, Write
from .helper.jobs import HelperJobs, runs_apart
from .tier_jobs import Jobs, TierJobs

_TIMEOUT_S = 120.0
_WRITERS = 4
_NAMESPACE = Namespace(bytes(32), b"")


class _Forget(Task):
    lane = Lane.WRITE

    def run(self, tier: TierAccess) -> None:
        tier.forget()


class TierBench:
    """`read` and `write` return GB/s, and raise OSError unless every byte was moved."""

    def __init__(self, tier: Tier, chunk_bytes: int, size: int, chunk_tokens: int = 16) -> None:
        layout = KVLayout((KVGroup(0, Kind.FULL, chunk_tokens),), chunk_tokens)
        self._chunks = range(max(size // chunk_bytes, 1))
        self._chunk_bytes = chunk_bytes
        self._fd = os.memfd_create("kv-offload-bench")
        os.ftruncate(self._fd, pool_bytes := len(self._chunks) * chunk_bytes)
        claim_huge_pages(self._fd, 0, pool_bytes)
        self.pool = np.frombuffer(mmap.mmap(self._fd, 0), np.uint8)
        self.pool.reshape(-1, chunk_bytes)[:] = np.frombuffer(os.urandom(chunk_bytes), np.uint8)
        self._pack_chunks = pack_chunks(layout, tier, chunk_bytes)
        self._job_ids = count()
        self._keys = Keys()
        self._news = threading.Condition()
        self._reports: dict[int, Report] = {}
        self._jobs: Jobs = (
            HelperJobs(tier, tier.settings.type, layout, self._fd, self._notify)
            if runs_apart(tier)
            else TierJobs(tier, tier.settings.type, layout, time.monotonic, self._notify)
        )
        if not self._jobs.open():
            self._jobs.close(0)
            raise OSError("it can't be reached")
        in_pool = PoolBytes(self.pool, chunk_bytes, [1], [[range(chunk_bytes)]])
        self._jobs.use([RecordLayout([(_NAMESPACE, in_pool)], chunk_bytes)])

    def _notify(self) -> None:
        with self._news:
            self._news.notify_all()

    def write(self) -> float:
        """Under new keys, in place of the last ones."""
        self.delete()
        self._keys = Keys.from_packed(os.urandom(32 * len(self._chunks)), 32)
        parts = self._parts(len(self.pool) // _WRITERS)
        rate, done = self._run([Write([part], time.time_ns()) for part in parts])
        if any(progress.dropped_records for progress in done):
            raise OSError("it had no space for the benchmark's records")
        return rate

    def read(self) -> float:
        rate, done = self._run([*map(Read, self._parts(READ_JOB_BYTES))])
        if sum(progress.blocks for progress in done) != len(self._chunks):
            raise OSError("it lost or damaged some of the benchmark's records")
        return rate

    def _parts(self, size: int) -> list[Part]:
        span = self._pack_chunks
        step = max(size // self._chunk_bytes // span, 1) * span
        stretches = [self._chunks[first : first + step] for first in self._chunks[::step]]
        return [Part(0, blocks, blocks, self._chunks) for blocks in stretches]

    def _run(self, tasks: Sequence[Task]) -> tuple[float, list[Progress]]:
        """It sleeps until there is news: polling would take the GIL more than an engine does."""
        with self._news:
            started, ids = time.perf_counter(), [next(self._job_ids) for _ in tasks]
            for job_id, task in zip(ids, tasks, strict=True):
                self._jobs.submit(TierOrder(job_id, 0, self._keys, task), _TIMEOUT_S)
            self._jobs.flush()
            while not self._have_ended(ids):
                self._news.wait(1)
            seconds, reports = time.perf_counter() - started, [*map(self._reports.pop, ids)]
        if not all(report.end is JobEnd.DONE for report in reports):
            raise OSError(f"a {tasks[0].lane.value} has failed, or not ended in {_TIMEOUT_S:g} s")
        return len(self.pool) / seconds / 1e9, [report.detail.progress for report in reports]

    def _have_ended(self, ids: Sequence[int]) -> bool:
        self._reports.update((r.job_id, r) for r in self._jobs.poll() if r.end is not JobEnd.LATE)
        return all(job_id in self._reports for job_id in ids)

    def delete(self) -> None:
        if self._keys:
            self._run([_Forget()])
        self._keys = Keys()

    def close(self) -> None:
        try:
            self.delete()
        finally:
            self._jobs.close(_TIMEOUT_S)
            os.close(self._fd)
