"""Format version 2: any record, encrypted with AES-256-GCM. See docs/storage.md.

Each record has a key of its own, derived from 32 random bytes. So its segments' numbers serve as
nonces, and no two engines ever use one nonce under one key.
"""

import hmac
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..scratch import Scratch
from ..tier import Buffer
from .pack import VERSION

MAGIC = b"KVOE"
_HEAD = struct.Struct("<4sI8sQ32s")  # Magic, version, the secret's id, plain length, salt.
_SEGMENT_BYTES = 1 << 20
_TAG_BYTES = 16
_SALT_BYTES = 32

_scratch = Scratch()


def sealed_size(size: int) -> int:
    return _HEAD.size + size + -(-size // _SEGMENT_BYTES) * _TAG_BYTES


def sealed_start(wanted: int, size: int) -> int:
    """How much of an envelope must be read for the first `wanted` of its `size` plain bytes."""
    return sealed_size(min(wanted + -wanted % _SEGMENT_BYTES, size))


class Secret:
    """One of a tier's encryption keys."""

    def __init__(self, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._key, self._aes = key, AESGCM
        self._id = self._derive(b"id")[:8]

    def _derive(self, purpose: bytes, content: bytes = b"") -> bytes:
        return hmac.digest(self._key, b"kv-offload " + purpose + b"\0" + content, "sha256")

    def disguise(self, digest: bytes) -> bytes:
        """For a model's digest. Every record's name depends on all of it, and shows only a part."""
        return self._derive(b"names", digest)

    def _cipher(self, salt: bytes) -> Any:
        return self._aes(self._derive(b"record", salt))

    def seal(self, name: bytes, plain: Sequence[Buffer], sealed: Buffer) -> None:
        size, salt = sum(map(len, plain)), os.urandom(_SALT_BYTES)
        head, cipher = _HEAD.pack(MAGIC, VERSION, self._id, size, salt), self._cipher(salt)
        sealed[: _HEAD.size] = np.frombuffer(head, np.uint8)
        for nonce, parts, segment in _segments(plain, sealed):
            data = parts[0]
            if len(parts) > 1:
                data = np.concatenate(parts, out=_scratch.take(len(segment) - _TAG_BYTES))
            cipher.encrypt_into(nonce, data.data, name + head, segment.data)

    def open(self, name: bytes, sealed: Buffer, size: int, plain: Sequence[Buffer]) -> bool:
        """Fill `plain` with the start of a value of `size` bytes. Returns whether it is genuine.

        From the first segment that is not, `plain` is zeros, which the record's own checks refuse.
        """
        from cryptography.exceptions import InvalidTag

        salt = sealed[_HEAD.size - _SALT_BYTES : _HEAD.size].tobytes()
        head, cipher = _HEAD.pack(MAGIC, VERSION, self._id, size, salt), self._cipher(salt)
        is_genuine = sealed[: _HEAD.size].tobytes() == head
        for nonce, parts, segment in _segments(plain, sealed):
            length = len(segment) - _TAG_BYTES
            data = parts[0] if len(parts[0]) == length else _scratch.take(length)
            try:
                if is_genuine:
                    cipher.decrypt_into(nonce, segment.data, name + head, data.data)
            except InvalidTag:
                is_genuine = False
            if not is_genuine:
                data[:] = 0
            for part in parts if data is not parts[0] else ():
                part[:], data = data[: len(part)], data[len(part) :]
        return is_genuine

    def opens_whole(self, name: bytes, value: Buffer) -> bool | None:
        """For a reader that does not know what to expect. None if it is under another secret."""
        if len(value) < _HEAD.size:
            return False
        _, _, secret_id, size, _ = _HEAD.unpack_from(value.data)
        if secret_id != self._id:
            return None
        is_whole = size > 0 and sealed_size(size) == len(value)
        return is_whole and self.open(name, value, size, [np.empty(size, np.uint8)])


def _segments(
    plain: Sequence[Buffer], sealed: Buffer
) -> Iterator[tuple[bytes, list[Buffer], Buffer]]:
    """Each segment's nonce, as much of its plain text as `plain` covers, and its sealed bytes."""
    buffers, rest = iter(plain), plain[0][:0]
    for number, start in enumerate(range(_HEAD.size, len(sealed), _SEGMENT_BYTES + _TAG_BYTES)):
        parts, lacking = [], _SEGMENT_BYTES
        while lacking and len(rest := rest if len(rest) else next(buffers, rest)):
            parts.append(rest[:lacking])
            rest, lacking = rest[lacking:], lacking - len(parts[-1])
        yield number.to_bytes(12), parts, sealed[start : start + _SEGMENT_BYTES + _TAG_BYTES]
