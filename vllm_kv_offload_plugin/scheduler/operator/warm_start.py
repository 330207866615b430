"""Lists this engine's most used prefixes in the tiers, and at the start reads an earlier one's."""

import math
import time
from collections.abc import Sequence

from ...cache.context import ReqContext
from ...cache.keys import Keys
from ...cache.ram import Ram
from ...storage.format.lists import Prefix
from ...tiering.link import TierLink
from ...tiering.lists import SharedList
from ...tiering.preloads import Preloads

_LISTING_S = 60.0
_SHARE_OF_RAM = 0.5
# These bound the step that makes the list.
_MOST_RUNS, _MOST_CHUNKS = 256, 1 << 16


class WarmStart:
    def __init__(self, ram: Ram, tiers: Sequence[TierLink], preloads: Preloads) -> None:
        self._ram, self._preloads = ram, preloads
        self._shared = SharedList("most used", tiers, self._preload)
        self.due_at = -math.inf if tiers else math.inf

    def renew(self) -> None:
        ram, is_first = self._ram, self.due_at == -math.inf
        self.due_at = ram.now + _LISTING_S
        if is_first:
            self._shared.read()
            return
        chunks = min(ram.capacity_chunks * _SHARE_OF_RAM, _MOST_CHUNKS)
        used = ram.history.most_used(chunks, _MOST_RUNS)
        self._shared.set([Prefix("", 0, by, keys.width, bytes(keys.packed)) for keys, by in used])
        self._shared.write(time.time_ns())

    def _preload(self, prefixes: list[Prefix]) -> None:
        for prefix in prefixes[:_MOST_RUNS]:
            if prefix.keys:
                context = ReqContext("warm start", arrived_at=self._ram.now, author=prefix.author)
                self._preloads.add(Keys.from_packed(prefix.keys, prefix.key_bytes), context)
