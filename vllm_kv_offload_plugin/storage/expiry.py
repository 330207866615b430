"""Deletes the records that have outlived their tier's `ttl_s`. They miss already."""

import threading
import time
from functools import cache, partial

from ..logs import ThrottledWarning
from .format.labels import MODEL_BYTES, label_keys, read_label
from .health import describe
from .tier import ExpiringSettings, Tier

# Each sweep lists the whole tier.
_SWEEPS_IN_A_TTL, _LONGEST_PAUSE_S = 4, 3600

_warn = ThrottledWarning()


class Expiry:
    """On a thread of its own, since an idle engine takes no steps."""

    def __init__(self, tier: Tier, name: str) -> None:
        self._tier, self._name = tier, name
        self._is_stopped = threading.Event()

    def start(self) -> None:
        settings = self._tier.settings
        if isinstance(settings, ExpiringSettings) and settings.ttl_s and settings.writes:
            run = partial(self._run, settings.ttl_s)
            threading.Thread(target=run, name="kv-offload-expiry", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()

    def _run(self, ttl_s: int) -> None:
        while not self._is_stopped.is_set():
            try:
                delete_expired(self._tier, ttl_s)
            except Exception as error:  # Each client has kinds of its own.
                if not self._is_stopped.is_set():
                    cause = describe(error, self._tier.secrets)
                    _warn("Expired records of KV tier %s can't be deleted: %s", self._name, cause)
            self._is_stopped.wait(min(ttl_s / _SWEEPS_IN_A_TTL, _LONGEST_PAUSE_S))


def delete_expired(tier: Tier, ttl_s: int) -> None:
    cutoff, label_of = time.time_ns() - ttl_s * 10**9, cache(partial(read_label, tier))
    expired = [
        key
        for key, _, used_ns in tier.scan()
        if used_ns is not None and used_ns < cutoff
        if not tier.lists_foreign_values or label_of(key[:MODEL_BYTES])
    ]
    # Labels go last, or a sweep that fails would leave records that look like another program's.
    labels = {key for key in expired if key in label_keys(key)}
    for keys in ([key for key in expired if key not in labels], list(labels)):
        if keys:
            tier.delete(keys)
