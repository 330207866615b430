"""Reports the pool's size and use."""

from collections import Counter
from collections.abc import Iterable

from ..cache.ram import Ram
from ..sizes import format_size
from . import metrics
from .breakdown import RAM

_EVICTIONS = [metrics.series(metrics.EVICTIONS, ever_used) for ever_used in ("false", "true")]


class PoolGauges:
    def __init__(self, ram: Ram, tally: metrics.Tally) -> None:
        self._ram, self._tally = ram, tally
        self._reported: object = None
        layout, size, tokens = ram.layout, ram.total_frames * ram.frame_bytes, ram.capacity_tokens
        tally.set(metrics.CAPACITY_BYTES, size)
        tally.set(metrics.CAPACITY_TOKENS, tokens)
        chunks = tokens // layout.chunk_tokens
        blocks = layout.chunk_tokens // max(group.block_tokens for group in layout.groups)
        tally.set(metrics.series(metrics.CONFIG_INFO, RAM, chunks, blocks, size, tokens), 1)

    def summary(self, handlers: Iterable[str], policy: str) -> str:
        ram, layout = self._ram, self._ram.layout
        kinds = Counter((group.kind.value, group.block_tokens) for group in layout.groups)
        groups = (f"{n} x {kind} ({size}-token blocks)" for (kind, size), n in kinds.items())
        return (
            f"KV offloading: {format_size(ram.total_frames * ram.frame_bytes)} of RAM holds up "
            f"to {ram.capacity_tokens} tokens, in chunks of {layout.chunk_tokens}. Groups: "
            f"{', '.join(groups)}. Handler: {', '.join(sorted(handlers))}. Eviction: {policy}."
        )

    def update(self, quarantined_blocks: int) -> None:
        ram, tally, usage = self._ram, self._tally, self._ram.take_usage()
        if (usage, quarantined_blocks) == self._reported and not any(usage.evicted_chunks):
            return
        self._reported = usage, quarantined_blocks
        tally.set(metrics.QUARANTINED_BLOCKS, quarantined_blocks)
        for name, chunks in zip(_EVICTIONS, usage.evicted_chunks, strict=True):
            if chunks:
                tally.add(name, chunks)
        tokens = usage.resident_chunks * ram.layout.chunk_tokens
        tally.set(metrics.USED_BYTES, usage.used_frames * ram.frame_bytes)
        tally.set(metrics.USED_TOKENS, min(tokens, ram.capacity_tokens))
        tally.set(metrics.QUARANTINED_BYTES, usage.withheld_frames * ram.frame_bytes)
