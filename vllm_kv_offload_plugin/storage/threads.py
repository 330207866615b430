"""A small thread pool that a stalled server can't keep the process alive with."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_CLOSE_WAIT_S = 1.0


class Threads:
    """Unlike `ThreadPoolExecutor`'s, these are daemons, which are not joined at exit."""

    def __init__(self, name: str, count: int) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"kv-offload-{name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self) -> None:
        while task := self._queue.get():
            task()
            del task  # It may hold much memory, and this thread may now wait for long.

    def submit(self, function: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._queue.put(run)
        return future

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Raises only when no call is running any more."""
        futures = [self.submit(lambda item=item: function(item)) for item in items]  # type: ignore[misc]
        wait(futures, return_when="FIRST_EXCEPTION")
        wait([future for future in futures if not future.cancel()])
        return [future.result() for future in futures if not future.cancelled()]

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        deadline = time.monotonic() + _CLOSE_WAIT_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
