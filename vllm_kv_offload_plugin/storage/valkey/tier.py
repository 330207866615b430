"""A tier on Valkey or Redis, standalone or cluster. The server's own policy bounds it."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal
from urllib.parse import unquote, unquote_plus, urlsplit

from pydantic import Field, SecretStr, field_validator

from ...config import ConfigError, expanded
from ...logs import logger
from ..health import describe
from ..tier import (
    LARGE_PACK_BYTES,
    ExpiringSettings,
    Listing,
    Record,
    Tier,
    key_named,
    require_extra,
)
from .servers import Servers, pool_for
from .wire import REFUSED, Command, exchange

_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")
# For a server that evicts only keys which expire.
_LONG_TTL_S = 365 * 86_400
_SCAN_BATCH = 1000


class ValkeySettings(ExpiringSettings):
    locality: Literal["LOCAL", "REMOTE"] | None = "REMOTE"
    url: SecretStr = Field(description='the server, such as "valkey://cache:6379"')
    password_env: str | None = None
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
        expanded(parts.netloc.rpartition("@")[2])  # A password may have any character.
        return url


class ValkeyTier(Tier):
    Settings = ValkeySettings
    settings: ValkeySettings
    pack_bytes = LARGE_PACK_BYTES
    runs_in_helper = True

    def __init__(self, settings: ValkeySettings) -> None:
        super().__init__(settings)
        require_extra("valkey", "valkey")
        self._prefix = settings.key_prefix.encode()
        self._servers = Servers(settings.url.get_secret_value(), self._password)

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
            with self._servers.client():
                pass
        except ConfigError:
            raise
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
        if self.settings.writes and (risk := self._servers.memory_risk):
            fix = "Set maxmemory, and maxmemory-policy allkeys-lru."
            logger.warning("The valkey tier's server %s. %s", risk, fix)

    def _each(self, items: Sequence[Any], queue: Callable[[Any, Any], object]) -> list[Any]:
        """One round trip to each server."""
        with self._servers.client() as client:
            pipeline = client.pipeline(transaction=False)
            for item in items:
                queue(pipeline, item)
            return list(pipeline.execute())

    @property
    def _ttl_s(self) -> int | None:
        """Known only once there is a client."""
        return self.settings.ttl_s or (
            _LONG_TTL_S if self._servers.evicts_only_expiring_keys else None
        )

    def _name(self, key: bytes) -> bytes:
        return self._prefix + key.hex().encode()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return list(map(bool, self._each(keys, lambda p, key: p.exists(self._name(key)))))

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        def use(pipeline: Any, record: Record) -> None:
            name, ttl = self._name(record.key), self._ttl_s
            pipeline.execute_command(*(("EXPIRE", name, ttl) if ttl else ("TOUCH", name)))

        # Last first, so that a prefix is never older than its tail.
        return list(map(bool, self._each(records[::-1], use)))[::-1]

    def read(self, records: Sequence[Record]) -> list[int | None]:
        # GETRANGE would copy each value in the server, for which a full one would evict others.
        return self._exchange([("GET", self._name(record.key)) for record in records], records)

    def read_start(self, record: Record, size: int) -> bool:
        if record.size > size // 2:
            return self.read([record])[0] is not None
        command = "GETRANGE", self._name(record.key), 0, record.size - 1
        return bool(self._exchange([command], [record])[0]) or self.contains([record.key])[0]

    def write(self, records: Sequence[Record]) -> int:
        with self._servers.client():
            expiry = ("EX", self._ttl_s) if self._ttl_s else ()
        records = records[::-1]  # As in `refresh`.
        self._exchange([("SET", self._name(r.key), r, "NX", *expiry) for r in records], records)
        return len(records)

    def _exchange(self, commands: Sequence[Command], records: Sequence[Record]) -> list[int | None]:
        sizes: dict[int, int | None] = {}
        with self._servers.client() as client:
            by_server = defaultdict(list)
            for n, command in enumerate(commands):
                by_server[pool_for(client, command[1])].append(n)
            for pool, own in by_server.items():
                replies = exchange(pool, [commands[n] for n in own], [records[n] for n in own])
                sizes.update(zip(own, replies, strict=True))
            for n in [n for n, size in sizes.items() if size == REFUSED]:
                sizes[n] = _through_client(client, commands[n], records[n])
        return [sizes[n] for n in range(len(records))]

    def delete(self, keys: Sequence[bytes]) -> None:
        self._each(keys, lambda p, key: p.unlink(self._name(key)))

    def scan(self) -> Iterator[Listing]:
        pattern = re.sub(rb"([*?\[\]\\])", rb"\\\1", self._prefix) + b"*"
        with self._servers.client() as client:
            names = client.scan_iter(pattern, _SCAN_BATCH, _type="string")
        seen: set[bytes] = set()  # A scan may name a key twice.
        while batch := list(islice(names, _SCAN_BATCH)):
            found = {key_named(name[len(self._prefix) :].decode("latin-1")) for name in batch}
            keys = [key for key in found if key and key not in seen]
            seen.update(keys)
            yield from self._listings(client, keys)

    def exact_sizes(self, listings: Sequence[Listing]) -> list[int]:
        return self._each(listings, lambda p, listing: p.strlen(self._name(listing.key)))

    def _listings(self, client: Any, keys: Sequence[bytes]) -> Iterator[Listing]:
        """STRLEN and the like would count as a use. So the size is the server's, with overhead."""
        pipeline = client.pipeline(transaction=False)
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
        self._servers.close()


def _through_client(client: Any, command: Command, record: Record) -> int | None:
    """The client follows a redirection, and raises any other error."""
    value = client.execute_command(*(a.to_bytes() if isinstance(a, Record) else a for a in command))
    if not isinstance(value, bytes):
        return None
    record.fill(value[: record.size].ljust(record.size, b"\0"))
    return len(value)
