"""The helper itself. It ends with its worker, but first finishes the writes that it was given."""

import logging
import mmap
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ...config import ConfigError
from ...logs import logger
from ..tier_jobs import FLUSH_TIMEOUT_S, TierJobs
from .messages import Close, Log, Opened, Start, Submit, Use

# How often the jobs' deadlines are checked, and how often a busy helper says that it is alive.
_DEADLINES_S, _ALIVE_S = 0.05, 1.0


class _Worker(logging.Handler):
    """The other end. Our log goes there too, so that it follows the operator's set-up."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending, self._pid = connection, threading.Lock(), os.getppid()
        self.inbox: SimpleQueue[list[Any]] = SimpleQueue()
        self._has_hung_up, self.told_at = False, 0.0

    def listen(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self.inbox.put(self._connection.recv())
        finally:
            self._has_hung_up = True
            self.inbox.put([])

    @property
    def is_gone(self) -> bool:
        """A fork of it may keep the connection open."""
        return self._has_hung_up or os.getppid() != self._pid

    def send(self, messages: list[Any]) -> None:
        with self._sending, suppress(OSError):
            self.told_at = time.monotonic()
            self._connection.send(messages)

    def emit(self, record: logging.LogRecord) -> None:
        if self.is_gone:
            print(f"{record.levelname} KV offloading: {record.getMessage()}", file=sys.stderr)
        else:
            self.send([Log(record.levelno, record.getMessage())])


def _serve(worker: _Worker, start: Start) -> None:
    pool = np.frombuffer(mmap.mmap(start.pool_fd, 0), np.uint8)
    tier = start.tier_class(start.settings)
    jobs = TierJobs(tier, start.name, start.layout, time.monotonic, lambda: worker.inbox.put([]))
    try:
        worker.send([Opened(jobs.open())])
    except ConfigError as error:  # That stops a start. Later, each job tries again.
        worker.send([Opened(False, str(error))])
    while not (worker.is_gone and worker.inbox.empty()):
        messages = []
        with suppress(Empty):
            messages = worker.inbox.get(timeout=_ALIVE_S if jobs.is_idle else _DEADLINES_S)
        for message in messages:
            match message:
                case Use():
                    jobs.use(message.in_pool(pool))
                case Submit(order, timeout_s):
                    jobs.submit(order, timeout_s)
                case Close(flush_s):
                    jobs.close(flush_s)
                    return
        reports = [*jobs.poll()]
        if reports or (not jobs.is_idle and time.monotonic() > worker.told_at + _ALIVE_S):
            worker.send(reports)
    if not jobs.is_idle:
        logger.warning(
            "The engine was ended while KV tier %s was busy. The writes that have begun are being "
            "finished, but prompts that still waited for their turn are not stored. If it was "
            "stopped on purpose, raise VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS.",
            start.name,
        )
    jobs.close(FLUSH_TIMEOUT_S)


def main() -> None:
    # These may be sent to a whole process group, and the engine writes on after them.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    worker, (start,) = _Worker(connection), connection.recv()
    logger.addHandler(worker)
    logger.setLevel(start.log_level)
    threading.Thread(target=worker.listen, daemon=True).start()
    _serve(worker, start)
    os._exit(0)  # A client's own threads may never end.


main()
