"""Where records begin and end. They lie on a grid of a fixed number of chunks."""

from collections.abc import Iterator

from ...cache.groups import KVLayout
from ..tier import Tier
from .pack import chunks_in


def span_chunks(layout: KVLayout, tier: Tier) -> int:
    """In a full plain record."""
    return max(-(-tier.record_tokens // layout.chunk_tokens), 1)


def pack_chunks(layout: KVLayout, tier: Tier, chunk_bytes: int) -> int:
    """In a full pack. This is part of the format: with another number, stored packs would miss."""
    return max(chunks_in(tier.pack_bytes, max(chunk_bytes, 1)), span_chunks(layout, tier))


def record_blocks_of(extent: range, wanted: range, step: int) -> Iterator[range]:
    for start in range(wanted.start // step * step, wanted.stop, step):
        yield range(max(start, extent.start), min(start + step, extent.stop))
