"""A tier on S3, or a server that speaks it. The bucket's lifecycle rules bound it."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

import numpy as np
from cachetools import LRUCache
from pydantic import Field, field_validator

from ..config import ConfigError, Count, Place
from ..logs import ThrottledWarning
from .threads import Threads
from .tier import (
    LARGE_PACK_BYTES,
    ExpiringSettings,
    Listing,
    Record,
    Tier,
    TierSettings,
    key_named,
    require_extra,
)

_PARALLEL_REQUESTS = 32
# S3 keeps no time of use, so an object that is used is copied onto itself, once in such a period.
_USE_PERIOD_S = 600
_PERIODS_IN_A_TTL = 8
_REMEMBERED_KEYS = 100_000
_BUSY = (408, 429)
_BEYOND_THE_END = 416
_ARCHIVED = "InvalidObjectState"
# Small enough for the allocator to reuse its memory.
_PIECE_BYTES = 256 << 10
# A metadata service that is briefly away looks like having no credentials at all.
_CREDENTIAL_PAUSES_S = (0.5, 1.5)

_warn = ThrottledWarning()


class S3Settings(ExpiringSettings):
    locality: Literal["LOCAL", "REMOTE"] | None = "REMOTE"
    bucket: str = Field(pattern=r"^[\w.\-]+$", description="the bucket's name, without s3://")
    prefix: str = "kv-offload"
    endpoint: Place | None = None
    region: Place | None = None
    tokens_per_object: Count = Field(256, ge=1)

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str | None) -> str | None:
        if endpoint is not None:
            parts = urlsplit(endpoint)
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in endpoint:
                raise ValueError(
                    "expected http://HOST[:PORT] or https://HOST[:PORT], with no login"
                )
        return endpoint


class S3Tier(Tier):
    Settings: ClassVar[type[TierSettings]] = S3Settings
    settings: S3Settings
    pack_bytes = LARGE_PACK_BYTES
    runs_in_helper = True
    lists_foreign_values = True  # Other programs name objects by their SHA-256 too.

    def __init__(self, settings: S3Settings) -> None:
        super().__init__(settings)
        require_extra("s3", "boto3")
        self.record_tokens = settings.tokens_per_object
        self._lock = threading.Lock()
        self.use_period_s = _USE_PERIOD_S
        if settings.ttl_s:
            self.use_period_s = min(_USE_PERIOD_S, max(settings.ttl_s // _PERIODS_IN_A_TTL, 1))
        self._periods: LRUCache[bytes, int] = LRUCache(_REMEMBERED_KEYS)
        """In which each object was last written, as far as we have seen."""
        self._client: Any = None
        # Apart, so that a probe never queues behind transfers.
        self._lookups: Threads
        self._reads: Threads
        self._writes: Threads
        self._threads: list[Threads] = []

    def open(self) -> None:
        from botocore import config, exceptions

        self.close()  # What an earlier attempt has left.
        self._lookups = Threads("s3-lookup", _PARALLEL_REQUESTS)
        self._reads = Threads("s3-read", _PARALLEL_REQUESTS)
        self._writes = Threads("s3-write", _PARALLEL_REQUESTS // 4)
        self._threads = [self._lookups, self._reads, self._writes]
        options = config.Config(
            connect_timeout=2,
            read_timeout=10,
            retries={"total_max_attempts": 2, "mode": "standard"},
            max_pool_connections=3 * _PARALLEL_REQUESTS,
            # Records carry a checksum of their own, which is far cheaper.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        settings = self.settings
        try:
            for pause in _CREDENTIAL_PAUSES_S:
                with suppress(exceptions.NoCredentialsError):
                    return self._connect(options)
                time.sleep(pause)
            self._connect(options)
        except exceptions.ClientError as error:
            if not 400 <= _status(error) < 500 or _status(error) in _BUSY:
                raise
            problem = "does not exist" if _status(error) == 404 else "refuses these credentials"
            raise ConfigError(
                f"The s3 tier's bucket {settings.bucket!r} {problem} (HTTP {_status(error)}). "
                "Check bucket, endpoint and region, and that the credentials may list the bucket."
            ) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.CredentialRetrievalError,
        ):
            raise
        except exceptions.BotoCoreError as error:
            raise ConfigError(
                f"The s3 tier can't be set up: {error}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or give the process a profile or a role."
            ) from None

    def _connect(self, options: Any) -> None:
        import boto3

        settings = self.settings
        self._client = boto3.Session().client(
            "s3",
            settings.region,
            endpoint_url=settings.endpoint,
            config=options,
            **self._client_options(),
        )
        self._client.head_bucket(Bucket=settings.bucket)

    def _client_options(self) -> dict[str, Any]:
        return {}

    def _object(self, key: bytes) -> dict[str, str]:
        name = f"{self.settings.prefix.strip('/')}/{key.hex()}".lstrip("/")
        return {"Bucket": self.settings.bucket, "Key": name}

    def _request(self, call: str, key: bytes, **arguments: Any) -> Any:
        """The response, or None if there is no such object."""
        try:
            response = getattr(self._client, call)(**self._object(key), **arguments)
        except self._client.exceptions.ClientError as error:
            if _status(error) != 404 or call == "put_object":
                raise
            response = None
        with self._lock:
            if response is None or call == "delete_object":
                self._periods.pop(key, None)
            else:
                written = response.get("LastModified")
                self._periods[key] = self._period(written.timestamp() if written else time.time())
        return response

    def _period(self, seconds: float) -> int:
        return int(seconds // self.use_period_s)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self._lookups.map(self._exists, keys)

    def _exists(self, key: bytes) -> bool:
        if (head := self._request("head_object", key)) is None:
            return False
        ttl_s = self.settings.ttl_s
        return not ttl_s or bool(head["LastModified"].timestamp() > time.time() - ttl_s)

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        stale = [record.key for record in records if not self._is_marked(record.key)]
        found = dict(zip(stale, self._writes.map(self._mark, stale), strict=True))
        return [found.get(record.key, True) for record in records]

    def _is_marked(self, key: bytes) -> bool:
        with self._lock:
            return self._periods.get(key) == self._period(time.time())

    def _mark(self, key: bytes) -> bool:
        """Returns whether the object is there. Another engine may have marked it already."""
        if not self._exists(key) or self._is_marked(key):
            return self._is_marked(key)
        copy = {"CopySource": self._object(key), "MetadataDirective": "REPLACE"}
        try:
            return self._request("copy_object", key, **copy) is not None
        except self._client.exceptions.ClientError as error:
            _warn("The s3 tier can't mark objects as used, so they age from their write: %s", error)
            with self._lock:
                self._periods[key] = self._period(time.time())
            return True

    def read(self, records: Sequence[Record]) -> list[int | None]:
        # A probe reads single records, which must not queue behind transfers.
        if len(records) == 1:
            return [self._read(records[0])]
        return self._reads.map(self._read, records)

    def read_start(self, record: Record, size: int) -> bool:
        part = {"Range": f"bytes=0-{record.size - 1}"} if record.size < size else {}
        return self._read(record, **part) is not None

    def _read(self, record: Record, **part: str) -> int | None:
        try:
            response = self._request("get_object", record.key, **part)
        except self._client.exceptions.ClientError as error:
            if _status(error) != _BEYOND_THE_END and error.response["Error"]["Code"] != _ARCHIVED:
                raise
            return 0  # This one object is of no use.
        return None if response is None else _receive(response, record)

    def write(self, records: Sequence[Record]) -> int:
        self._writes.map(lambda r: self._request("put_object", r.key, Body=r.to_bytes()), records)
        return len(records)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._writes.map(lambda key: self._request("delete_object", key), keys)

    def scan(self) -> Iterator[Listing]:
        folder = self._object(b"")["Key"]
        pages = self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self.settings.bucket, Prefix=folder):
            for item in page.get("Contents", ()):
                if key := key_named(item["Key"].removeprefix(folder)):
                    yield Listing(key, item["Size"], int(item["LastModified"].timestamp() * 1e9))

    def close(self) -> None:
        while self._threads:
            self._threads.pop().close()
        if self._client is not None:
            self._client.close()
            self._client = None


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _receive(response: Any, record: Record) -> int:
    """The body's own `readinto` would copy while it holds the GIL, which numpy does not."""
    size = left = int(response["ContentLength"])
    with closing(response["Body"]) as body:
        for buffer in record.buffers:
            rest = buffer[:left]
            left -= len(rest)
            while len(rest):
                if not (piece := body.read(min(len(rest), _PIECE_BYTES))):
                    raise ConnectionError("the server's reply was cut off")
                rest[: len(piece)] = np.frombuffer(piece, np.uint8)
                rest = rest[len(piece) :]
    return size
