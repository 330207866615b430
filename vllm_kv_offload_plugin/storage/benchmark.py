"""Moves one long prompt to a tier and back by the code that a worker runs, checksums included."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from operator import methodcaller
from queue import Empty, SimpleQueue

import numpy as np

from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.keys import Keys
from .access import RecordLayout, Store, TierAccess
from .format.catalog import Namespace
from .format.grid import pack_chunks
from .records.pool_bytes import PoolBytes
from .runner import TierRunner
from .scratch import Scratch
from .tier import Tier
from .work import READ_JOB_BYTES, Lane, Part, Progress

_TIMEOUT_S = 120.0
_WRITERS = 4
_NAMESPACE = Namespace(bytes(32), b"")

_Job = Callable[[TierAccess], None]


class TierBench:
    """`read` and `write` return GB/s, and raise OSError unless every byte was moved."""

    def __init__(self, tier: Tier, chunk_bytes: int, size: int, chunk_tokens: int = 16) -> None:
        layout = KVLayout((KVGroup(0, Kind.FULL, chunk_tokens),), chunk_tokens)
        self._chunks = range(max(size // chunk_bytes, 1))
        self._chunk_bytes = chunk_bytes
        self.pool = Scratch().take(len(self._chunks) * chunk_bytes)
        self.pool.reshape(-1, chunk_bytes)[:] = np.frombuffer(os.urandom(chunk_bytes), np.uint8)
        in_pool = PoolBytes(self.pool, chunk_bytes, [1], [[range(chunk_bytes)]])
        self._store = Store(tier, layout)
        self._layout = RecordLayout([(_NAMESPACE, in_pool)], chunk_bytes)
        self._pack_chunks = pack_chunks(layout, tier, chunk_bytes)
        self._job_ids = count()
        self._keys = Keys()
        self._runner = TierRunner(tier, tier.settings.type, time.monotonic)
        if not self._runner.open():
            raise OSError("it can't be reached")

    def write(self) -> float:
        """Under new keys, in place of the last ones."""
        self.delete()
        self._keys = Keys([os.urandom(32) for _ in self._chunks])
        parts = self._parts(len(self.pool) // _WRITERS)
        rate, done = self._run(
            Lane.WRITE, [methodcaller("write", [p], time.time_ns()) for p in parts]
        )
        if any(progress.dropped_records for progress in done):
            raise OSError("it had no space for the benchmark's records")
        return rate

    def read(self) -> float:
        reads = [methodcaller("read", part) for part in self._parts(READ_JOB_BYTES)]
        rate, done = self._run(Lane.READ, reads)
        if sum(progress.blocks for progress in done) != len(self._chunks):
            raise OSError("it lost or damaged some of the benchmark's records")
        return rate

    def _parts(self, size: int) -> list[Part]:
        span = self._pack_chunks
        step = max(size // self._chunk_bytes // span, 1) * span
        stretches = [self._chunks[first : first + step] for first in self._chunks[::step]]
        return [Part(0, blocks, blocks, self._chunks) for blocks in stretches]

    def _run(self, lane: Lane, jobs: Sequence[_Job]) -> tuple[float, list[Progress]]:
        """The jobs report by themselves: polling would take the GIL more than an engine does."""
        ended: SimpleQueue[Progress | Exception] = SimpleQueue()

        def work(job: _Job, progress: Progress, go_on: Callable[[], bool]) -> None:
            try:
                job(TierAccess(self._store, [self._layout], self._keys, progress, go_on))
                ended.put(progress)
            except Exception as error:
                ended.put(error)

        started, done = time.perf_counter(), []
        for job in jobs:
            self._runner.submit(next(self._job_ids), lane, partial(work, job), _TIMEOUT_S)
        for _ in jobs:
            try:
                outcome = ended.get(timeout=_TIMEOUT_S)
            except Empty:
                raise TimeoutError(f"no {lane.value} ended in {_TIMEOUT_S:g} s") from None
            if isinstance(outcome, Exception):
                raise outcome
            done.append(outcome)
        return len(self.pool) / (time.perf_counter() - started) / 1e9, done

    def delete(self) -> None:
        keys, self._keys = self._keys, Keys()
        TierAccess(self._store, [self._layout], keys, Progress(), lambda: True).forget()

    def close(self) -> None:
        try:
            self.delete()
        finally:
            self._runner.close(time.monotonic() + _TIMEOUT_S)
