"""Whose KV it is. An author is a short hash of a request's tenant, and one of its `cache_salt`.

They are part of stored keys. Where two names share a hash, erasing one costs the other its cache.
"""

import hashlib

_TAG_BYTES = 4
AUTHOR_BYTES = 2 * _TAG_BYTES
NOBODY = b""
_NO_TAG = bytes(_TAG_BYTES)


def author_of(tenant: str | None = None, salt: str | None = None) -> bytes:
    return _tag(b"tenant", tenant) + _tag(b"salt", salt) if tenant or salt else NOBODY


def _tag(kind: bytes, name: str | None) -> bytes:
    if not name:
        return _NO_TAG
    text = name.encode(errors="surrogatepass")
    tag = hashlib.blake2b(text, digest_size=_TAG_BYTES, person=kind).digest()
    return b"\1" * _TAG_BYTES if tag == _NO_TAG else tag


def names_of(author: bytes) -> tuple[bytes, bytes]:
    """Its tenant alone, and its salt alone. An erasure names one of the two."""
    return author[:_TAG_BYTES] + _NO_TAG, _NO_TAG + author[_TAG_BYTES:]


def has_salt(author: bytes) -> bool:
    return any(author[_TAG_BYTES:])
