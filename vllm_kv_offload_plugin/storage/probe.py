"""Finds how much of a request a tier holds, in a few round trips."""

from collections.abc import Sequence
from typing import NamedTuple

from ..cache.groups import Kind
from .catalog import Catalog
from .tier import Tier

_SEARCH_WIDTH = 16
# How far below the end of the attention KV to look for a window or state, in records.
_POINT_BATCHES = (16, 240, 768)


class Holdings(NamedTuple):
    """In chunks."""

    dense_end: int
    """How far the full-attention groups reach."""
    points: frozenset[int] | None
    """Ends for which the other groups have their windows and states. None if there are none."""

    def shared_with(self, other: "Holdings") -> "Holdings":
        points = self.points if other.points is None else other.points
        if self.points is not None and points is not None:
            points &= self.points
        return Holdings(min(self.dense_end, other.dense_end), points)


def probe(
    tier: Tier, catalog: Catalog, groups: Sequence[int], chunks: int, dense_from: int, wanted: range
) -> Holdings:
    """Search `groups`. RAM has the first `dense_from` chunks, and `wanted` are the useful ends."""
    dense = [group for group in groups if catalog.layout.groups[group].kind is Kind.FULL]
    sparse = [group for group in groups if group not in dense]

    def found(groups: Sequence[int], ends: Sequence[int]) -> list[int]:
        asked = [(end, e.key) for end in ends for g in groups if (e := catalog.last_entry(g, end))]
        answers = tier.contains([key for _, key in asked]) if asked else []
        lacking = {end for (end, _), present in zip(asked, answers, strict=True) if not present}
        return [end for end in ends if end not in lacking]

    span, dense_end = catalog.span, chunks
    if dense and dense_from < chunks:
        # Tails are evicted first, so a tier holds a prefix. A hole shows when it is read.
        low, high = dense_from // span, chunks // span
        while low < high:
            stride = max((high - low) // _SEARCH_WIDTH, 1)
            first_round = low == dense_from // span
            tried = [low + 1] if first_round else [*range(low + stride, high, stride), high]
            present = found(dense, [spans * span for spans in tried])
            gap = next((spans for spans in tried if spans * span not in present), high + 1)
            low, high = max([low, *(spans for spans in tried if spans < gap)]), gap - 1
        tails = range(max(low * span, dense_from) + 1, min((low + 1) * span, chunks + 1))
        dense_end = max([dense_from, low * span, *found(dense, tails)])
    if not sparse:
        return Holdings(dense_end, None)
    ends = range(min(dense_end, wanted.stop - 1), wanted.start - 1, -1)
    points: list[int] = []
    for size in _POINT_BATCHES if span == 1 else (span + 1,):
        points, ends = found(sparse, ends[:size]), ends[size:]
        if points:
            break
    return Holdings(dense_end, frozenset(points))
