"""A tier on Mooncake Store, which pools the RAM of many hosts. Its master bounds it."""

import json
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from ..config import ConfigError, Place
from .scratch import Scratch
from .tier import LARGE_PACK_BYTES, Buffer, Record, Tier, TierSettings, require_extra

_KEYS_AT_ONCE = 1024
_NO_SPACE, _WRONG_SIZE, _EXISTS = -200, -600, -705
# These concern one key alone, which is absent, is being written, or has outlasted its lease.
_KEY_ERRORS = range(-799, -699)
_TRIAL_TIMEOUT_S = 8
_TRIAL = """
import json, os, sys
from mooncake.store import MooncakeDistributedStore
os._exit(bool(MooncakeDistributedStore().setup(*json.loads(sys.argv[1]))))
"""


class MooncakeSettings(TierSettings):
    locality: Literal["LOCAL", "REMOTE"] | None = "REMOTE"
    master: Place = Field(min_length=1, description='the master, such as "mooncake-master:50051"')
    protocol: Literal["tcp", "rdma"] = "tcp"
    rdma_devices: str = ""
    metadata_server: Place = Field("P2PHANDSHAKE", min_length=1)
    local_hostname: Place | None = Field(None, min_length=1)
    key_prefix: str = "kv-offload:"


class MooncakeTier(Tier):
    """Lends the store no memory. Only a buffer for each thread is registered with it."""

    Settings = MooncakeSettings
    settings: MooncakeSettings
    pack_bytes = LARGE_PACK_BYTES
    runs_in_helper = True

    def __init__(self, settings: MooncakeSettings) -> None:
        super().__init__(settings)
        require_extra("mooncake", "mooncake", package="mooncake-transfer-engine-non-cuda")
        self._store: Any = None
        self._scratch = Scratch()
        # The client must never be left with memory that has been freed, as when a thread ends.
        self._registered: dict[int, Buffer] = {}

    def open(self) -> None:
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            raise ConfigError(
                f"The mooncake tier's client can't be loaded: {error}. On Debian or Ubuntu, "
                "install libibverbs1, libcurl4 and libnuma1."
            ) from None
        s = self.settings
        host = s.local_hostname or socket.gethostname()
        arguments = [host, s.metadata_server, 0, 0, s.protocol, s.rdma_devices, s.master]
        store = MooncakeDistributedStore()
        if not _connects(arguments) or store.setup(*arguments):
            raise ConnectionError(f"no {s.protocol} client could join the master {s.master}")
        self._store = store

    def _names(self, keys: Sequence[bytes]) -> list[str]:
        return [self.settings.key_prefix + key.hex() for key in keys]

    def _call(self, method: str, *columns: Sequence[Any], allows: int = 0) -> list[int]:
        codes: list[int] = []
        options = {"force": True} if method == "batch_remove" else {}  # In spite of leases.
        for first in range(0, len(columns[0]), _KEYS_AT_ONCE):
            batch = [column[first : first + _KEYS_AT_ONCE] for column in columns]
            codes += getattr(self._store, method)(*batch, **options)
        errors = [code for code in codes if code < 0 and code != allows and code not in _KEY_ERRORS]
        if errors or len(codes) != len(columns[0]):
            raise ConnectionError(f"Mooncake's {method} failed with the codes {errors[:3]}")
        return codes

    def _registered_buffers(self, sizes: Sequence[int]) -> list[Buffer]:
        before = self._scratch.memory.ctypes.data
        self._scratch.take(self.pack_bytes + (1 << 20))
        buffers, memory = self._scratch.take_each(sizes), self._scratch.memory
        if memory.ctypes.data not in self._registered:
            if before in self._registered and not self._store.unregister_buffer(before):
                del self._registered[before]
            if code := self._store.register_buffer(memory.ctypes.data, len(memory)):
                raise OSError(f"Mooncake refused to register a buffer, with the code {code}")
            self._registered[memory.ctypes.data] = memory
        return buffers

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [code == 1 for code in self._call("batch_is_exist", self._names(keys))]

    def _get(self, records: Sequence[Record], sizes: Sequence[int]) -> list[int | None]:
        """A value that is longer than its size here counts as one byte longer."""
        buffers, names = self._registered_buffers(sizes), self._names([r.key for r in records])
        places = [buffer.ctypes.data for buffer in buffers]
        codes = self._call("batch_get_into", names, places, sizes, allows=_WRONG_SIZE)
        for record, buffer, code in zip(records, buffers, codes, strict=True):
            if code > 0:
                record.fill(buffer[: record.size])
        return [
            None if code in _KEY_ERRORS else size + 1 if code == _WRONG_SIZE else code
            for code, size in zip(codes, sizes, strict=True)
        ]

    def read(self, records: Sequence[Record]) -> list[int | None]:
        return self._get(records, [record.size for record in records])

    def read_start(self, record: Record, size: int) -> bool:
        return self._get([record], [size])[0] is not None

    def write(self, records: Sequence[Record]) -> int:
        sizes = [record.size for record in records]
        buffers, names = self._registered_buffers(sizes), self._names([r.key for r in records])
        for record, buffer in zip(records, buffers, strict=True):
            np.concatenate(record.buffers, out=buffer)
        places = [buffer.ctypes.data for buffer in buffers]
        codes = self._call("batch_put_from", names, places, sizes, allows=_NO_SPACE)
        return [*(code in (0, _EXISTS) for code in codes), False].index(False)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._call("batch_remove", self._names(keys))

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None
            self._registered.clear()


def _connects(arguments: list[Any]) -> bool:
    """In another process first: the client keeps the GIL for as long as it waits for a master."""
    command = [sys.executable, "-c", _TRIAL, json.dumps(arguments)]
    try:
        return not subprocess.run(command, capture_output=True, timeout=_TRIAL_TIMEOUT_S).returncode
    except subprocess.TimeoutExpired:
        return False
