"""Claims and pins the deferred part of a pool while the engine serves."""

import os
import threading
import time

from .handler import TransferHandler
from .placement import Placement

_STOP_WAIT_S = 5.0


class BackgroundPinning:
    def __init__(self, handler: TransferHandler, placement: Placement, pace: float) -> None:
        """Pinning holds up kernel launches, so after each call it rests `pace` times as long."""
        self._handler = handler
        self._placement = placement
        self._pace = pace
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kv-offload-pin", daemon=True)
        self.is_done = False
        self.error: Exception | None = None

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        try:
            self._claim_and_pin()
        except Exception as error:  # Plain copies need no pins, and claim the pages they touch.
            self.error = error
        self.is_done = True

    def _claim_and_pin(self) -> None:
        pool, cpus = self._handler.pool, self._placement.cpus
        if cpus:
            os.sched_setaffinity(0, cpus)  # A pin call may claim a few pages too.
        # Its own first: by then the others have claimed theirs, which makes them quick to pin.
        own, others = self._placement.deferred_spans(pool)
        for number, span in enumerate(own + others):
            if self._stop.is_set():
                return
            if number < len(own):
                pool.populate(span)
            if self.error is None:
                self._pin(span)

    def _pin(self, span: range) -> None:
        started = time.perf_counter()
        try:
            for _ in self._handler._pin_in_steps(span):
                self._stop.wait(self._pace * (time.perf_counter() - started))
                started = time.perf_counter()
        except Exception as error:  # The other pages are still to be claimed.
            self.error = error

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_WAIT_S)
