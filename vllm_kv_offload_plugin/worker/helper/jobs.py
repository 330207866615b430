"""The worker's side of a helper: passes orders on, and replaces a helper that dies or hangs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import Empty
from typing import Any

from ...cache.groups import KVLayout
from ...config import ConfigError
from ...jobs import JobEnd, Report
from ...logs import logger
from ...storage.access import RecordLayout
from ...storage.health import Health
from ...storage.runner import OPEN_TIMEOUT_S
from ...storage.tier import Tier
from ...storage.work import Lane, Progress, TierDetail
from ...tiering.tasks import TierOrder
from .messages import Close, Opened, Start, Submit, Use
from .process import Process

# For Python's start and the imports, on a host that is busy.
_START_S = 30.0
# A helper with jobs speaks once a second, whatever its tier does.
_LONGEST_SILENCE_S = 30.0
_EXIT_S = 2.0
SWITCHED_OFF = TierDetail(Progress(), is_up=False)


def runs_apart(tier: Tier) -> bool:
    """A subclass may keep state that others look at, so each class must say so itself."""
    return bool(vars(type(tier)).get("runs_in_helper"))


class HelperJobs:
    def __init__(
        self,
        tier: Tier,
        name: str,
        layout: KVLayout,
        pool_fd: int,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        level = logger.getEffectiveLevel()
        self._start = Start(type(tier), tier.given_settings, name, layout, pool_fd, level)
        self._on_end, self._health = on_end, Health(f"The jobs of KV tier {name}")
        self._process: Process | None = Process(self._start, on_end)
        self._use = Use([])
        self._unsent: list[Any] = []
        self._running: dict[int, Lane] = {}
        self._stuck: set[int] = set()
        self._killed: dict[Process, set[int]] = {}
        """Their jobs may touch the pool until they are gone."""
        self._refused: list[Report] = []

    def open(self) -> bool:
        assert self._process
        opened = None
        with suppress(Empty):
            opened = self._process.inbox.get(timeout=OPEN_TIMEOUT_S + _START_S)
        if opened is None or opened.refusal:
            self._process.end(0)
            failure = f"The helper of KV tier {self._start.name} did not start: see above."
            raise ConfigError(opened.refusal if opened else failure)
        return bool(opened.is_open)

    def use(self, layouts: Sequence[RecordLayout]) -> None:
        self._use = Use.of(layouts)
        self._unsent.append(self._use)

    def submit(self, order: TierOrder, timeout_s: float) -> None:
        now = time.monotonic()
        if self._process is None and self._health.allows(now):
            with suppress(OSError):  # The host is out of processes or memory.
                self._process, self._unsent = Process(self._start, self._on_end), [self._use]
        if self._process is None:
            self._refused.append(Report(order.job_id, JobEnd.FAILED, detail=SWITCHED_OFF))
            return
        if not self._running:
            self._process.heard_at = now
        self._running[order.job_id] = order.task.lane
        self._unsent.append(Submit(order, timeout_s))

    def flush(self) -> None:
        if self._unsent and self._process:
            self._process.send(self._unsent)
            self._unsent = []

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._stuck or self._killed or self._refused)

    @property
    def is_awaited(self) -> bool:
        """Not once an answer has come, which the step should take at once."""
        has_news = self._process is None or not self._process.inbox.empty()
        return not has_news and any(lane is not Lane.WRITE for lane in self._running.values())

    def poll(self) -> Iterator[Report]:
        refused, self._refused = self._refused, []
        yield from refused
        while (process := self._process) and not process.inbox.empty():
            message = process.inbox.get()
            if message is None:
                yield from self._lose(process, "its helper process has died")
            elif isinstance(message, Opened):
                self._health.succeeded()
            else:
                self._running.pop(message.job_id, None)
                is_stuck = message.end is JobEnd.STALLED
                (self._stuck.add if is_stuck else self._stuck.discard)(message.job_id)
                yield message
        if process and self._running and time.monotonic() > process.heard_at + _LONGEST_SILENCE_S:
            yield from self._lose(process, "its helper process hangs")
        for gone in [each for each in self._killed if each.popen.poll() is not None]:
            yield from (Report(n, JobEnd.LATE) for n in self._killed.pop(gone))

    def _lose(self, process: Process, cause: str) -> list[Report]:
        process.popen.kill()
        self._health.failed(time.monotonic(), cause)
        reports = [Report(job_id, JobEnd.STALLED, detail=SWITCHED_OFF) for job_id in self._running]
        self._killed[process] = self._stuck | self._running.keys()
        self._process, self._running, self._stuck = None, {}, set()
        return reports

    def close(self, flush_s: float) -> bool:
        self._unsent.append(Close(flush_s))
        self.flush()
        process, self._process = self._process, None
        is_gone = process is None or process.end(flush_s + _EXIT_S)
        return is_gone and all(each.end(0) for each in self._killed)
