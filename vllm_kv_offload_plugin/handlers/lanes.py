"""Handlers that do their work on two threads, so that a load never queues behind a store."""

import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import torch

from .handler import Copy, CopyResult, TransferHandler
from .pages import DevicePages
from .pool import HostPool

_SHUTDOWN_WAIT_S = 5.0


class LaneHandler(TransferHandler):
    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        super().__init__(pages, pool)
        self._results: deque[CopyResult] = deque()
        self._loads: SimpleQueue[Any] = SimpleQueue()
        self._stores: SimpleQueue[Any] = SimpleQueue()
        # Daemons, or a copy that never ends would keep the process from exiting.
        self._threads = [
            threading.Thread(
                target=self._serve, args=(queue, to_device), name=f"kv-offload-{name}", daemon=True
            )
            for name, queue, to_device in (
                ("load", self._loads, True),
                ("store", self._stores, False),
            )
        ]
        for thread in self._threads:
            thread.start()

    def _fence(self) -> Any:
        """On the model's thread: mark the device work that a new job must wait for."""

    @abstractmethod
    def _copy(self, copies: Sequence[Copy], fence: Any, to_device: bool) -> float | None:
        """On a lane's thread: copy, and return or raise only when no memory is being touched.

        May return the seconds that the device took, which exclude the wait for `fence`.
        """

    def load(self, job_id: int, copies: Sequence[Copy]) -> None:
        self._loads.put((job_id, copies, self._fence()))

    def store(self, job_id: int, copies: Sequence[Copy]) -> None:
        self._stores.put((job_id, copies, self._fence()))

    def poll(self) -> list[CopyResult]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def shutdown(self) -> None:
        self._loads.put(None)
        self._stores.put(None)
        for thread in self._threads:
            thread.join(_SHUTDOWN_WAIT_S)

    @torch.inference_mode()  # vLLM may have made its cache in this mode.
    def _serve(self, queue: SimpleQueue[Any], to_device: bool) -> None:
        for job_id, copies, fence in iter(queue.get, None):
            started = time.perf_counter()
            seconds = problem = None
            try:
                seconds = self._copy(copies, fence, to_device)
            except Exception as error:  # A failed copy is a miss, whatever the cause.
                problem = f"{type(error).__name__}: {error}"
            elapsed = time.perf_counter() - started
            self._results.append(CopyResult(job_id, seconds or elapsed, problem))
