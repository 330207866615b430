"""Claims and pins the deferred part of a pool while the engine serves."""

import threading
import time

from .handler import TransferHandler

_STOP_WAIT_S = 5.0


class BackgroundPinning:
    def __init__(self, handler: TransferHandler, pace: float) -> None:
        """Pinning holds up kernel launches, so after each call it rests `pace` times as long."""
        self._handler = handler
        self._pace = pace
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kv-offload-pin", daemon=True)
        self.is_done = False
        self.error: Exception | None = None

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        pool = self._handler.pool
        for span in pool.deferred_spans:
            pool.populate(span)
            started = time.perf_counter()
            try:
                if self.error is None:
                    self._handler.pin(span)
            except Exception as error:  # Plain copies need no pins.
                self.error = error
            if self._stop.wait(self._pace * (time.perf_counter() - started)):
                return
        self.is_done = True

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_WAIT_S)
