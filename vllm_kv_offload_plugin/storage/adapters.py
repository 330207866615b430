"""Fingerprints of LoRA adapters. vLLM's hashes cover only an adapter's name and path."""

import hashlib
import threading
from collections.abc import Callable
from pathlib import Path

import xxhash

from ..logs import logger
from .work import Adapter

_SUFFIXES = {".safetensors", ".bin", ".pt", ".tensors"}


class AdapterFingerprints:
    def __init__(self, locate: Callable[[str], Path | None]) -> None:
        self._locate = locate
        self._lock = threading.Lock()
        self._known: dict[Adapter, tuple[object, bytes | None]] = {}

    def of(self, adapter: Adapter | None) -> bytes | None:
        """None if the adapter's content is unknown, so that its requests must use no tier."""
        if adapter is None:
            return b""
        with self._lock:
            try:
                files = self._files(adapter)
                stats = [file.stat() for file in files]
                state = [(s.st_ino, s.st_size, s.st_ctime_ns) for s in stats]
                if adapter not in self._known:
                    self._known[adapter] = state, _digest(files)
            except OSError as error:
                self._give_up(adapter, f"its files can't be read ({error})")
                return None
            if state != self._known[adapter][0]:
                # The engine may hold the old content or the new.
                self._give_up(adapter, "its files changed while it was in use")
            return self._known[adapter][1]

    def _files(self, adapter: Adapter) -> list[Path]:
        folder = self._locate(adapter.path)
        files = [file for file in folder.iterdir() if file.suffix in _SUFFIXES] if folder else []
        if not folder or not files:
            raise FileNotFoundError("no weights on this host")
        return [*sorted(files), folder / "adapter_config.json"]

    def _give_up(self, adapter: Adapter, reason: str) -> None:
        if self._known.get(adapter, (None, b""))[1] is not None:
            logger.warning("Requests for the LoRA at %s use no KV tier: %s.", adapter.path, reason)
        self._known[adapter] = None, None


def _digest(files: list[Path]) -> bytes:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, xxhash.xxh3_128).digest())
    return digest.digest()
