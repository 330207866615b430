"""Reports the pool's size and use."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..logs import logger
from ..sizes import format_size
from . import metrics
from .messages import Handshake
from .outcomes import RAM
from .state import Shared

_EVICTIONS = [metrics.series(metrics.EVICTIONS, ever_used) for ever_used in ("false", "true")]


class PoolGauges:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._last: tuple[Any, ...] = ()
        cache, layout, tally = shared.cache, shared.model.layout, shared.tally
        size, tokens = cache.pool.total * shared.frame_bytes, cache.capacity_tokens
        tally.set(metrics.CAPACITY_BYTES, size)
        tally.set(metrics.CAPACITY_TOKENS, tokens)
        chunks, blocks = tokens // layout.chunk_tokens, min(s.chunk_blocks for s in cache.shapes)
        tally.set(metrics.series(metrics.CONFIG_INFO, RAM, chunks, blocks, size, tokens), 1)

    def log_start(self, handshakes: Sequence[Handshake]) -> None:
        cache, layout = self._shared.cache, self._shared.model.layout
        kinds = Counter((group.kind.value, group.block_tokens) for group in layout.groups)
        logger.info(
            "KV offloading: %s of RAM holds up to %d tokens, in chunks of %d. Groups: %s. "
            "Handler: %s. Eviction: %s.",
            format_size(cache.pool.total * self._shared.frame_bytes),
            cache.capacity_tokens,
            layout.chunk_tokens,
            ", ".join(f"{n} x {kind} ({size}-token blocks)" for (kind, size), n in kinds.items()),
            ", ".join(sorted({h.handler for h in handshakes if h.handler})),
            self._shared.settings.eviction_policy,
        )

    def update(self) -> None:
        """Called in every step, of which most change nothing."""
        shared = self._shared
        cache, tally = shared.cache, shared.tally
        index, free, blocks = cache.index, cache.pool.free_count, shared.pins.quarantined_blocks
        state = (
            free,
            index.resident_chunks,
            shared.quarantined_frames,
            blocks,
            *index.evicted_chunks,
        )
        if state == self._last:
            return
        self._last = (*state[:-2], 0, 0)
        tally.set(metrics.USED_BYTES, (cache.pool.total - free) * self._shared.frame_bytes)
        tokens = index.resident_chunks * cache.layout.chunk_tokens
        tally.set(metrics.USED_TOKENS, min(tokens, cache.capacity_tokens))
        tally.set(metrics.QUARANTINED_BYTES, shared.quarantined_frames * self._shared.frame_bytes)
        tally.set(metrics.QUARANTINED_BLOCKS, blocks)
        for name, chunks in zip(_EVICTIONS, index.evicted_chunks, strict=True):
            tally.add(name, chunks)
        index.evicted_chunks = [0, 0]
