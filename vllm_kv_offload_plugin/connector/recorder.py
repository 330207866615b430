"""Writes the engine's requests as a trace for `kv-offload plan`. It holds no text or tokens."""

import hashlib
import json
import os
import queue
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ..cache.keys import Keys
from ..config import ConfigError
from ..logs import ThrottledWarning, logger

_LONGEST_QUEUE = 4096
_CLOSE_WAIT_S = 5.0


class _Row(NamedTuple):
    seconds: float
    prompt_tokens: int
    output_tokens: int
    keys: Keys


class TraceRecorder:
    def __init__(self, path: Path, max_bytes: int, chunk_tokens: int, now: float) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise ConfigError(
                f"record_trace can't be written: {error}. Name another file."
            ) from None
        self._file = os.fdopen(fd, "ab")
        self._path = path
        self._room = max_bytes - os.fstat(fd).st_size
        self._chunk_tokens = chunk_tokens
        self._epoch_offset = time.time() - now
        # vLLM's hashes have a public seed, so anyone could test a guessed prompt against them.
        self._secret = os.urandom(16)
        self._rows: queue.Queue[_Row | None] = queue.Queue(_LONGEST_QUEUE)
        self._warn = ThrottledWarning()
        self._thread = threading.Thread(target=self._write, name="kv-offload-trace", daemon=True)
        self._thread.start()

    def record(self, seconds: float, prompt_tokens: int, output_tokens: int, keys: Keys) -> None:
        if self._thread.is_alive():
            try:
                self._rows.put_nowait(_Row(seconds, prompt_tokens, output_tokens, keys))
            except queue.Full:
                self._warn("record_trace can't keep up, and leaves requests out.")

    def _line(self, row: _Row) -> bytes:
        chunks = range(min(row.prompt_tokens // self._chunk_tokens, len(row.keys)))
        # 48 bits, which every JSON reader holds exactly.
        digests = (hashlib.blake2b(row.keys[n], key=self._secret, digest_size=6) for n in chunks)
        ids = [int.from_bytes(digest.digest()) for digest in digests]
        if row.prompt_tokens > len(ids) * self._chunk_tokens:
            ids.append(0)  # The partial last block, which is never stored.
        fields = {
            "timestamp": round((row.seconds + self._epoch_offset) * 1000, 3),
            "input_length": row.prompt_tokens,
            "output_length": row.output_tokens,
            "block_tokens": self._chunk_tokens,
            "hash_ids": ids,
        }
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"

    def _write(self) -> None:
        try:
            with self._file:
                for line in map(self._line, iter(self._rows.get, None)):
                    self._room -= len(line)
                    if self._room < 0:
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
