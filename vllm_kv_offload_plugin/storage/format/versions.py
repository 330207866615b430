"""Judges a stored value by itself, whichever format version wrote it."""

from collections.abc import Sequence
from enum import Enum, auto

from ..tier import Buffer
from . import envelope, lists, pack, record

VERSIONS = (record.VERSION, pack.VERSION, lists.VERSION)
"""Those that this release reads."""
BEFORE_AUTHORS = VERSIONS[:2]
"""Engines of these stored everybody's KV alike."""


class Verdict(Enum):
    GOOD = auto()
    BAD = auto()
    OTHER_VERSION = auto()
    OTHER_SECRET = auto()


def judge(key: bytes, value: Buffer, secrets: Sequence[envelope.Secret] = ()) -> Verdict:
    """Every version has its magic and then its number, at a value's start or in its trailer."""
    payload, trailer = value[: -record.TRAILER_BYTES], value[-record.TRAILER_BYTES :]
    if pack.is_whole_pack(key, value) or any(
        record.is_intact(key, [payload, trailer], len(value), version) for version in VERSIONS
    ):
        return Verdict.GOOD
    for magic, fields in ((pack.MAGIC, value), (envelope.MAGIC, value), (record.MAGIC, trailer)):
        start = fields[:8].tobytes()
        if start[:4] == magic and int.from_bytes(start[4:], "little") > max(VERSIONS):
            return Verdict.OTHER_VERSION
    if value[:4].tobytes() != envelope.MAGIC:
        return Verdict.BAD
    answers = {secret.opens_whole(key, value) for secret in secrets} - {None}
    return Verdict.GOOD if True in answers else Verdict.BAD if answers else Verdict.OTHER_SECRET
