"""What a manager of your own may know of the cache."""

from typing import Protocol

from .context import ReqContext
from .groups import KVLayout
from .keys import Keys


class CacheView(Protocol):
    """The cache that all groups' managers share. Change it only through `OffloadingManager`."""

    layout: KVLayout
    capacity_chunks: int
    """The longest request that fits."""
    store_threshold: int
    """The operator's setting."""

    @property
    def now(self) -> float:
        """In seconds, on a clock that only goes forward."""

    def seen_by(self, requests: int, keys: Keys, context: ReqContext) -> int:
        """How many of the first chunks were in at least that many requests, this one included."""
