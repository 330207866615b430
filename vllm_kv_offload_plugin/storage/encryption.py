"""Encrypts the values of any tier."""

import base64
import os
import re
from collections.abc import Sequence
from importlib.metadata import version

from ..config import ConfigError
from .format.envelope import Secret, sealed_size, sealed_start
from .scratch import Scratch
from .tier import PAGE_BYTES, Buffer, Record, Tier, require_extra

_KEY_BYTES = 32
# Each is tried for a prompt that the ones before it miss.
_MOST_KEYS = 8
_OLDEST_CRYPTOGRAPHY = 47
_FIX = f"Make a key with: openssl rand -base64 {_KEY_BYTES}"

_scratch = Scratch()


def secrets_of(tier: Tier) -> list[Secret]:
    """The first is for writing. Empty if the tier is not encrypted."""
    names = tier.settings.encryption_key_env
    if names is None:
        return []
    require_extra("encryption", "cryptography", "encryption_key_env")
    if int(version("cryptography").split(".")[0]) < _OLDEST_CRYPTOGRAPHY:
        raise ConfigError(
            "encryption_key_env needs a newer cryptography. Run: "
            f"pip install 'cryptography>={_OLDEST_CRYPTOGRAPHY}'"
        )
    keys = [key for name in names for key in _keys_in(name)]
    if len(keys) > _MOST_KEYS:
        raise ConfigError(f"encryption_key_env gives {len(keys)} keys. Keep {_MOST_KEYS} at most.")
    return list(map(Secret, dict.fromkeys(keys)))


def _keys_in(name: str) -> list[bytes]:
    texts = re.findall(r"[^\s,]+", os.environ.get(name, ""))
    if not texts:
        raise ConfigError(f"encryption_key_env names {name}, which is unset or empty. {_FIX}")
    try:
        keys = [base64.b64decode(text, validate=True) for text in texts]
    except ValueError:
        keys = []
    if {len(key) for key in keys} != {_KEY_BYTES}:
        raise ConfigError(
            f"encryption_key_env names {name}, which must hold {_KEY_BYTES} bytes in base64, or "
            f"several such keys with commas between them. {_FIX}"
        )
    return keys


class EncryptedTier(Tier):
    """Another tier, as one secret shows it. What is not genuine reads as a damaged value."""

    def __init__(self, tier: Tier, secret: Secret) -> None:
        super().__init__(tier.settings)
        self._tier, self._secret = tier, secret

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self._tier.contains(keys)

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        return self._tier.refresh(records)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._tier.delete(keys)

    def read(self, records: Sequence[Record]) -> list[int | None]:
        envelopes = _scratch.take_each([sealed_size(record.size) for record in records])
        sizes = self._tier.read(list(map(_holding, records, envelopes)))
        return [
            size and r.size * (size == len(e) and self._secret.open(r.key, e, r.size, r.buffers))
            for r, e, size in zip(records, envelopes, sizes, strict=True)
        ]

    def read_start(self, record: Record, size: int) -> bool:
        (envelope,) = _scratch.take_each([sealed_start(record.size, size)])
        if is_there := self._tier.read_start(_holding(record, envelope), sealed_size(size)):
            self._secret.open(record.key, envelope, size, record.buffers)
        return is_there

    def write(self, records: Sequence[Record]) -> int:
        envelopes = _scratch.take_each([sealed_size(record.size) for record in records])
        for record, envelope in zip(records, envelopes, strict=True):
            self._secret.seal(record.key, record.buffers, envelope)
        return self._tier.write(list(map(_holding, records, envelopes)))


def _holding(record: Record, envelope: Buffer) -> Record:
    """Cut after the last whole page, so that O_DIRECT can use those in place."""
    cut = len(envelope) - len(envelope) % PAGE_BYTES
    return record._replace(buffers=[part for part in (envelope[:cut], envelope[cut:]) if len(part)])
