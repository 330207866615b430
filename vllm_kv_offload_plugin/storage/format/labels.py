"""A small record for each model, which tells `kv-offload ls` whose the other records are."""

import time

import numpy as np

from ..tier import Record, Tier
from . import pack, record

MODEL_BYTES = 8
"""Every key starts with this much of its model's digest."""
_TEXT_BYTES = 448
_REMEMBER_S = 10


def label_keys(model: bytes) -> tuple[bytes, bytes]:
    """The one that we write, and the one that engines of format version 1 write."""
    old = model[:MODEL_BYTES].ljust(record.KEY_BYTES, b"\0")
    return old[:-1] + bytes([pack.VERSION]), old


def write_label(tier: Tier, model: bytes, text: str, used_ns: int) -> None:
    """It is as recently used as the model's newest record, and so evicted after it."""
    key = label_keys(model)[0]
    if not tier.refresh([Record(key, (), used_ns)])[0]:
        payload = np.frombuffer(text.encode()[-_TEXT_BYTES:].ljust(_TEXT_BYTES), np.uint8)
        tier.write([Record(key, record.seal(key, [payload]), used_ns)])


def read_label(tier: Tier, model: bytes) -> str | None:
    for key in label_keys(model):
        if content := record.read_small(tier, key, _TEXT_BYTES):
            # Whoever shares the tier wrote it, and it is about to reach a terminal.
            text = content.decode(errors="replace")
            return "".join(filter(str.isprintable, text)).strip()
    return None


class KnownLabels:
    """Says whether engines have stored a model in a tier, as of a moment ago."""

    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._answers: dict[bytes, tuple[float, bool]] = {}

    def has_version_1(self, model: bytes) -> bool:
        return self._has(label_keys(model)[1])

    def has_any_version(self, model: bytes) -> bool:
        return any(map(self._has, label_keys(model)))

    def _has(self, key: bytes) -> bool:
        (until, answer), now = self._answers.get(key, (0.0, False)), time.monotonic()
        if until < now:
            answer = self._tier.contains([key])[0]
            self._answers[key] = now + _REMEMBER_S, answer
        return answer
