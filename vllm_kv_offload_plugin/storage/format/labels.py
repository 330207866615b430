"""A small record for each model, which tells `kv-offload ls` whose the other records are."""

import numpy as np

from ..tier import Record, Tier
from . import record

MODEL_BYTES = 8
"""Every key starts with this much of its model's digest."""
_TEXT_BYTES = 448


def label_key(model: bytes) -> bytes:
    return model[:MODEL_BYTES].ljust(record.KEY_BYTES, b"\0")


def write_label(tier: Tier, model: bytes, text: str, used_ns: int) -> None:
    """It is as recently used as the model's newest record, and so evicted after it."""
    key = label_key(model)
    if not tier.refresh([Record(key, (), used_ns)])[0]:
        payload = np.frombuffer(text.encode()[-_TEXT_BYTES:].ljust(_TEXT_BYTES), np.uint8)
        tier.write([Record(key, record.seal(key, [payload]), used_ns)])


def read_label(tier: Tier, model: bytes) -> str | None:
    key = label_key(model)
    buffers = record.blank([np.zeros(_TEXT_BYTES, np.uint8)])
    (size,) = tier.read([Record(key, buffers)])
    if size is None or not record.is_intact(key, buffers, size):
        return None
    # Whoever shares the tier wrote it, and it is about to reach a terminal.
    return "".join(filter(str.isprintable, buffers[0].tobytes().decode(errors="replace"))).strip()
