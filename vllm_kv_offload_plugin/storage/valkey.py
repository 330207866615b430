"""A tier on Valkey or Redis, standalone or cluster. The server's own policy bounds it."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal
from urllib.parse import unquote, unquote_plus, urlsplit

import numpy as np
from pydantic import Field, SecretStr, field_validator

from ..config import ConfigError, Count
from .health import describe
from .tier import Listing, Record, Tier, TierSettings, key_named, require_extra

_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")
_CONNECT_TIMEOUT_S = 2.0
_REPLY_TIMEOUT_S = 10.0
_SCAN_BATCH = 1000


class ValkeySettings(TierSettings):
    locality: Literal["LOCAL", "REMOTE"] | None = "REMOTE"
    url: SecretStr = Field(description='the server, such as "valkey://cache:6379"')
    password_env: str | None = None
    ttl_s: Count | None = Field(None, ge=1)
    key_prefix: str = "kv-offload:"

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr) -> SecretStr:
        try:
            parts = urlsplit(url.get_secret_value())
            is_valid = (
                parts.scheme in _SCHEMES and parts.port != 0 and (parts.hostname or parts.path)
            )
        except ValueError:  # Its message may quote the password.
            is_valid = False
        if not is_valid:
            raise ValueError(
                "expected valkey://[:PASSWORD@]HOST[:PORT], or valkeys:// for TLS, with special "
                "characters in the password percent-encoded"
            )
        return url


class ValkeyTier(Tier):
    Settings = ValkeySettings
    settings: ValkeySettings

    def __init__(self, settings: ValkeySettings) -> None:
        super().__init__(settings)
        require_extra("valkey", "valkey")
        self._prefix = settings.key_prefix.encode()
        self._lock = threading.Lock()
        self._client: Any = None

    @property
    def _password(self) -> str | None:
        return os.environ.get(self.settings.password_env or "")

    @property
    def secrets(self) -> Sequence[str]:
        parts = urlsplit(self.settings.url.get_secret_value())
        as_written = [parts.password or "", *re.findall(r"password=([^&]*)", parts.query)]
        decoded = [decode(secret) for secret in as_written for decode in (unquote, unquote_plus)]
        return [*as_written, *decoded, self._password or ""]

    def open(self) -> None:
        from valkey import exceptions

        if self.settings.password_env and self._password is None:
            raise ConfigError(f"password_env names {self.settings.password_env}, which is not set.")
        try:
            self._connect()
        except (exceptions.ValkeyError, TypeError, ValueError) as error:
            refused = isinstance(error, exceptions.AuthenticationError) or not isinstance(
                error, exceptions.ConnectionError | exceptions.TimeoutError
            )
            if refused or "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigError(
                    f"The valkey tier's url does not work: {describe(error, self.secrets)}. "
                    "Check its user, password, database and TLS options."
                ) from None
            raise

    def _connect(self) -> Any:
        from valkey import Valkey, ValkeyCluster

        with self._lock:
            if self._client is None:
                url = self.settings.url.get_secret_value()
                options: dict[str, Any] = {
                    "socket_connect_timeout": _CONNECT_TIMEOUT_S,
                    "socket_timeout": _REPLY_TIMEOUT_S,
                    "password": self._password,
                }
                client: Any = Valkey.from_url(url, **options)
                if client.info("cluster").get("cluster_enabled"):
                    client.close()
                    client = ValkeyCluster.from_url(url, require_full_coverage=False, **options)
                self._client = client
            return self._client

    def _each(self, items: Sequence[Any], queue: Callable[[Any, Any], object]) -> list[Any]:
        """One round trip to each server."""
        pipeline = self._connect().pipeline(transaction=False)
        for item in items:
            queue(pipeline, item)
        return list(pipeline.execute())

    def _name(self, key: bytes) -> bytes:
        return self._prefix + key.hex().encode()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return list(map(bool, self._each(keys, lambda p, key: p.exists(self._name(key)))))

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        ttl = self.settings.ttl_s

        def use(pipeline: Any, record: Record) -> None:
            command = (
                ("EXPIRE", self._name(record.key), ttl)
                if ttl
                else ("TOUCH", self._name(record.key))
            )
            pipeline.execute_command(*command)

        # Last first, so that a prefix is never older than its tail.
        return list(map(bool, self._each(records[::-1], use)))[::-1]

    def read(self, records: Sequence[Record]) -> list[int | None]:
        # One byte more than is expected shows a longer value, without fetching all of it.
        values = self._each(records, lambda p, r: p.getrange(self._name(r.key), 0, r.size))
        return [
            r.fill(v) if v else self._empty_size(r) for r, v in zip(records, values, strict=True)
        ]

    def _empty_size(self, record: Record) -> int | None:
        return 0 if self.contains([record.key])[0] else None

    def write(self, records: Sequence[Record]) -> int:
        ttl = self.settings.ttl_s
        self._each(records[::-1], lambda p, r: p.set(self._name(r.key), _joined(r), ex=ttl))
        return len(records)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._each(keys, lambda p, key: p.unlink(self._name(key)))

    def scan(self) -> Iterator[Listing]:
        pattern = re.sub(rb"([*?\[\]\\])", rb"\\\1", self._prefix) + b"*"
        names = self._connect().scan_iter(pattern, _SCAN_BATCH, _type="string")
        seen: set[bytes] = set()  # A scan may name a key twice.
        while batch := list(islice(names, _SCAN_BATCH)):
            found = {key_named(name[len(self._prefix) :].decode("latin-1")) for name in batch}
            keys = [key for key in found if key and key not in seen]
            seen.update(keys)
            yield from self._listings(keys)

    def exact_sizes(self, listings: Sequence[Listing]) -> list[int]:
        return self._each(listings, lambda p, listing: p.strlen(self._name(listing.key)))

    def _listings(self, keys: Sequence[bytes]) -> Iterator[Listing]:
        """STRLEN and the like would count as a use. So the size is the server's, with overhead."""
        pipeline = self._connect().pipeline(transaction=False)
        for key in keys:
            pipeline.execute_command("MEMORY USAGE", self._name(key))
            pipeline.execute_command("OBJECT IDLETIME", self._name(key))
        replies, now = pipeline.execute(raise_on_error=False), time.time_ns()
        for key, size, idle_s in zip(keys, replies[::2], replies[1::2], strict=True):
            if isinstance(size, Exception):
                raise size
            if size is not None:  # A server that evicts by frequency keeps no idle time.
                yield Listing(key, size, now - idle_s * 10**9 if isinstance(idle_s, int) else None)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()


def _joined(record: Record) -> memoryview:
    """numpy copies without the GIL, and the client sends a view without another copy."""
    return np.concatenate(record.buffers).data
