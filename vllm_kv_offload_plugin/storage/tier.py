"""The interface of storage tiers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..config import ConfigError, StrictSettings

Buffer: TypeAlias = NDArray[np.uint8]


class Record(NamedTuple):
    """A value that lies in several buffers, which are the tier's only during the call."""

    key: bytes
    buffers: Sequence[Buffer]
    used_ns: int = 0
    """When it was last needed, since the epoch. Evict the lowest first."""

    @property
    def size(self) -> int:
        return sum(map(len, self.buffers))

    def to_bytes(self) -> bytes:
        return b"".join([buffer.data for buffer in self.buffers])

    def fill(self, data: bytes | Buffer) -> int:
        """Copy `data` into the buffers if it has their size. Returns its size."""
        if len(data) == self.size:
            source = np.frombuffer(data, dtype=np.uint8) if isinstance(data, bytes) else data
            offset = 0
            for buffer in self.buffers:
                buffer[:] = source[offset : offset + len(buffer)]
                offset += len(buffer)
        return len(data)


class TierSettings(StrictSettings):
    """The keys that every entry of `secondary_tiers` has. Subclass it to add your own."""

    type: str
    module_path: str | None = None
    access_mode: Literal["readwrite", "read", "write"] = "readwrite"
    locality: Literal["LOCAL", "REMOTE"] | None = None

    @property
    def reads(self) -> bool:
        return self.access_mode != "write"

    @property
    def writes(self) -> bool:
        return self.access_mode != "read"


class Tier(ABC):
    """A store of opaque values under 32-byte keys, which may lose or damage any of them.

    Callers verify what they read. Methods may block, and are called from several threads of
    several processes at once. Any exception takes the tier out of use until a later call succeeds.
    """

    Settings: ClassVar[type[TierSettings]] = TierSettings

    record_tokens: int = 0
    """Where each request is costly: how many tokens a record should hold. 0 means one chunk."""

    def __init__(self, settings: Any) -> None:
        """Must not connect or touch anything: the scheduler makes one too, to check settings."""
        self.settings: TierSettings = settings

    @property
    def secrets(self) -> Sequence[str]:
        """Strings to keep out of logs."""
        return ()

    def open(self) -> None:  # noqa: B027
        """Called once in each worker. `ConfigError` stops the start; other errors only warn."""

    @abstractmethod
    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key has a value. Does not count as a use."""

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        """Like `contains`, and note each one's `used_ns`. These records have no buffers."""
        return self.contains([record.key for record in records])

    @abstractmethod
    def read(self, records: Sequence[Record]) -> list[int | None]:
        """Fill the buffers. Returns each value's stored size, or None where there is none."""

    @abstractmethod
    def write(self, records: Sequence[Record]) -> int:
        """Publish each value whole or not at all. Returns how many of the first ones had room."""

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None:
        """Keys that have no value are no error."""

    def close(self) -> None:  # noqa: B027
        """Free connections and threads."""


def require_extra(extra: str, module: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(
            f"The {extra} tier needs the package {module}. In a clone of the plugin, run: "
            f"pip install '.[{extra}]'. Or run: pip install {module}"
        )
