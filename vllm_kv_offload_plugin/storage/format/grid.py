"""Where records begin and end. They lie on a grid of a fixed number of chunks."""

from collections.abc import Iterator

from ...cache.groups import KVLayout


def span_chunks(layout: KVLayout, record_tokens: int) -> int:
    return max(-(-record_tokens // layout.chunk_tokens), 1)


def record_blocks_of(extent: range, wanted: range, step: int) -> Iterator[range]:
    for start in range(wanted.start // step * step, wanted.stop, step):
        yield range(max(start, extent.start), min(start + step, extent.stop))
