"""Judges a stored value by itself, whichever format version wrote it."""

from enum import Enum, auto

from ..tier import Buffer
from . import pack, record

VERSIONS = (record.VERSION, pack.VERSION)
"""Those that this release reads."""


class Verdict(Enum):
    GOOD = auto()
    BAD = auto()
    OTHER_VERSION = auto()


def judge(key: bytes, value: Buffer) -> Verdict:
    """Every version has its magic and then its number, at a value's start or in its trailer."""
    payload, trailer = value[: -record.TRAILER_BYTES], value[-record.TRAILER_BYTES :]
    if pack.is_whole_pack(key, value) or any(
        record.is_intact(key, [payload, trailer], len(value), version) for version in VERSIONS
    ):
        return Verdict.GOOD
    for magic, fields in ((pack.MAGIC, value), (record.MAGIC, trailer)):
        start = fields[:8].tobytes()
        if start[:4] == magic and int.from_bytes(start[4:], "little") > max(VERSIONS):
            return Verdict.OTHER_VERSION
    return Verdict.BAD
