"""Writes the engine's requests to a trace file, on a thread of its own."""

import os
import queue
import threading
import time
from pathlib import Path

from ..cache.sizes import KVSizes
from ..config import ConfigError
from ..logs import ThrottledWarning, logger
from ..observe.trace import TraceRow
from .requests import Tracked

_LONGEST_QUEUE = 4096
_CLOSE_WAIT_S = 5.0


class TraceRecorder:
    def __init__(self, path: Path, max_bytes: int, sizes: KVSizes, now: float) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise ConfigError(
                f"record_trace can't be written: {error}. Name another file."
            ) from None
        self._file = os.fdopen(fd, "ab")
        self._path = path
        self._bytes_left = max_bytes - os.fstat(fd).st_size
        self._sizes = sizes
        self._epoch_offset = time.time() - now
        self._started_at: dict[Tracked, float] = {}
        self._secret = os.urandom(16)
        self._rows: queue.Queue[TraceRow | None] = queue.Queue(_LONGEST_QUEUE)
        self._warn = ThrottledWarning()
        self._thread = threading.Thread(target=self._write, name="kv-offload-trace", daemon=True)
        self._thread.start()

    def started(self, tracked: Tracked, now: float) -> None:
        self._started_at[tracked] = now + self._epoch_offset

    def finished(self, tracked: Tracked) -> None:
        started_at, request = self._started_at.pop(tracked, None), tracked.request
        if started_at is not None and self._thread.is_alive():
            lengths = request.num_prompt_tokens, request.num_output_tokens
            try:
                self._rows.put_nowait(TraceRow(started_at, *lengths, tracked.current_keys()))
            except queue.Full:
                self._warn("record_trace can't keep up, and leaves requests out.")

    def _write(self) -> None:
        try:
            with self._file:
                chunk_tokens = self._sizes.layout.chunk_tokens
                for number, row in enumerate(iter(self._rows.get, None)):
                    line = row.line(chunk_tokens, self._secret, None if number else self._sizes)
                    self._bytes_left -= len(line)
                    if self._bytes_left < 0:
                        logger.warning("%s has reached record_trace_max_bytes.", self._path)
                        return
                    self._file.write(line)
                    if self._rows.empty():
                        self._file.flush()
        except OSError as error:
            logger.warning("record_trace has stopped: %s", error)

    def close(self) -> None:
        if self._thread.is_alive() and not self._rows.full():
            self._rows.put(None)
        self._thread.join(_CLOSE_WAIT_S)
