"""The interface of storage tiers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from .. import migration
from ..config import AccessMode, ConfigError, Count, Size, StrictSettings

Buffer: TypeAlias = NDArray[np.uint8]

PAGE_BYTES = 4096
LARGE_PACK_BYTES = 16 << 20
"""For stores that are known to take it. Each record costs a millisecond or so of Python."""
_VARIABLE = re.compile(r"[A-Za-z_]\w*")
_KEY_NAME = re.compile(r"[0-9a-f]{64}")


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


class Listing(NamedTuple):
    key: bytes
    size: int
    used_ns: int | None = None
    """When it was last needed, or else written, if the tier knows."""


class TierSettings(StrictSettings):
    """The keys that every entry of `secondary_tiers` has. Subclass it to add your own."""

    _no_effect = migration.NO_EFFECT_IN_TIER

    type: str
    module_path: str | None = None
    access_mode: AccessMode = "readwrite"
    locality: Literal["LOCAL", "REMOTE"] | None = None
    enable_kv_events: bool = False
    max_write_bytes_per_day: Size | None = None
    encryption_key_env: tuple[str, ...] | None = None

    @field_validator("encryption_key_env", mode="before")
    @classmethod
    def _check_key_names(cls, value: object) -> object:
        names = value if isinstance(value, list | tuple) and value else [value]
        if value is None or all(isinstance(n, str) and _VARIABLE.fullmatch(n) for n in names):
            return value and names
        raise ValueError("expected an environment variable's name, or a list of them, and no key")

    @property
    def reads(self) -> bool:
        return self.access_mode != "write"

    @property
    def writes(self) -> bool:
        return self.access_mode != "read"


class ExpiringSettings(TierSettings):
    """Of a tier that lets a value miss once it has not been used for `ttl_s`."""

    ttl_s: Count | None = Field(None, ge=1)


class Tier(ABC):
    """A store of opaque values under 32-byte keys, which may lose or damage any of them.

    Callers verify what they read. Methods may block, and are called from several threads of
    several processes at once. Any exception takes the tier out of use until a later call succeeds.
    """

    Settings: ClassVar[type[TierSettings]] = TierSettings

    record_tokens: int = 0
    """Where each request is costly: how many tokens a record should hold at least."""

    pack_bytes: int = 4 << 20
    """The largest record of full attention, unless one chunk or `record_tokens` take more.

    Larger records cost fewer calls. What was stored with another value misses.
    """

    use_period_s: int = 0
    """If not 0, a listing's time tells only in which such period since the epoch it was used."""

    lists_foreign_values: bool = False
    """Whether `scan` may list other programs' values. Commands then spare what has no label."""

    runs_in_helper: ClassVar[bool] = False
    """Whether each worker runs it in a helper process, where it takes nothing of the model's GIL.

    It is made there anew from its settings, so its class must be importable. Not inherited.
    """

    def __init__(self, settings: Any) -> None:
        """Must not connect or touch anything: the scheduler makes one too, to check settings."""
        self.settings: TierSettings = settings
        self.given_settings: TierSettings = settings
        """Those that make another like it."""

    @property
    def secrets(self) -> Sequence[str]:
        """Strings to keep out of logs."""
        return ()

    def open(self) -> None:  # noqa: B027
        """Called in each worker before any other call, and again later for as long as it raises.

        At start, `ConfigError` stops the engine, and other errors only warn.
        """

    @abstractmethod
    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key has a value. Does not count as a use."""

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        """Like `contains`, and note each one's `used_ns`. These records have no buffers."""
        return self.contains([record.key for record in records])

    @abstractmethod
    def read(self, records: Sequence[Record]) -> list[int | None]:
        """Fill the buffers. Returns each value's stored size, or None where there is none."""

    def read_start(self, record: Record, size: int) -> bool:
        """Fill the buffers from the start of a value that should have `size` bytes.

        Returns whether there is a value. Override this if the store can read part of one: it then
        moves fewer bytes, and a value that was cut short still serves as far as it goes.
        """
        rest = [page_aligned(size - record.size)] if size > record.size else []
        return self.read([record._replace(buffers=[*record.buffers, *rest])])[0] is not None

    @abstractmethod
    def write(self, records: Sequence[Record]) -> int:
        """Publish each value whole or not at all. Returns how many of the first ones had space."""

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None:
        """Keys that have no value are no error."""

    def scan(self) -> Iterator[Listing]:
        """Every value, for `kv-offload ls`, `verify` and `prune`. Optional, and not a use."""
        raise NotImplementedError("this kind of tier can't list what it holds")

    def exact_sizes(self, listings: Sequence[Listing]) -> list[int]:
        """Override this if the sizes that `scan` gives are estimates."""
        return [listing.size for listing in listings]

    def usage(self) -> tuple[int, int] | None:
        """Bytes used and allowed, if they are cheap to know. Called after writes, for metrics."""
        return None

    def host_bytes(self) -> int:
        """How much of this host's memory it may fill. The start checks that there is as much."""
        return 0

    def obstacle(self) -> str | None:
        """What this host shows to be wrong with the settings, and the fix. Must contact no server.

        An engine logs it as a warning, and `kv-offload check` reports it.
        """
        return None

    def for_trial(self) -> AbstractContextManager["Tier"]:
        """Where `kv-offload check` and `bench` write. Override it if that could evict much."""
        return nullcontext(self)

    def close(self) -> None:  # noqa: B027
        """Free connections and threads."""


def whole_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


def page_aligned(size: int) -> Buffer:
    memory = np.zeros(size + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:size]


def key_named(name: str) -> bytes | None:
    """The key that `name` is the hex of, if any."""
    return bytes.fromhex(name) if _KEY_NAME.fullmatch(name) else None


def require_extra(extra: str, module: str, user: str = "", package: str = "") -> None:
    if find_spec(module) is None:
        user, package = user or f"The {extra} tier", package or module
        raise ConfigError(
            f"{user} needs the package {package}. In a clone of the plugin, run: "
            f"pip install '.[{extra}]'. Or run: pip install {package}"
        )
