"""A small record for each model, which tells `kv-offload ls` whose the other records are."""

import time
from collections.abc import Container

import numpy as np

from ..tier import Record, Tier
from . import record
from .versions import VERSIONS

MODEL_BYTES = 8
"""Every key starts with this much of its model's digest."""
_TEXT_BYTES = 448
_REMEMBER_S = 10


def label_keys(model: bytes) -> list[bytes]:
    """Those that engines of each format version write, the oldest first."""
    start = model[:MODEL_BYTES].ljust(record.KEY_BYTES - 1, b"\0")
    return [start + bytes([0 if version == 1 else version]) for version in VERSIONS]


def labelled_versions(tier: Tier, model: bytes) -> set[int]:
    """The format versions of the engines that have stored this model."""
    found = zip(VERSIONS, tier.contains(label_keys(model)), strict=True)
    return {version for version, is_there in found if is_there}


def write_label(tier: Tier, model: bytes, text: str, used_ns: int) -> None:
    """It is as recently used as the model's newest record, and so evicted after it."""
    key = label_keys(model)[-1]
    if not tier.refresh([Record(key, (), used_ns)])[0]:
        payload = np.frombuffer(text.encode()[-_TEXT_BYTES:].ljust(_TEXT_BYTES), np.uint8)
        tier.write([Record(key, record.seal(key, [payload]), used_ns)])


def read_label(tier: Tier, model: bytes) -> str | None:
    for key in reversed(label_keys(model)):
        if content := record.read_small(tier, key, _TEXT_BYTES):
            # Whoever shares the tier wrote it, and it is about to reach a terminal.
            text = content.decode(errors="replace")
            return "".join(filter(str.isprintable, text)).strip()
    return None


class KnownLabels:
    """Says whether engines have stored a model in a tier, as of a moment ago."""

    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._answers: dict[bytes, tuple[float, set[int]]] = {}

    def has_any(self, model: bytes, versions: Container[int]) -> bool:
        (until, found), now = self._answers.get(model, (0.0, set())), time.monotonic()
        if until < now:
            found = labelled_versions(self._tier, model)
            self._answers[model] = now + _REMEMBER_S, found
        return any(version in versions for version in found)
