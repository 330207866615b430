"""Finds how much of a request a tier holds, in a few round trips."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..cache.groups import Kind
from .catalog import Catalog
from .tier import Tier

_SEARCH_WIDTH = 16
# How far below the end of the attention KV to look for a window or state, in chunks.
_POINT_BATCHES = (16, 240, 768)
# More than the best point, in case another rank lacks that one.
_POINTS_REPORTED = 2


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
    dense_end = chunks
    if dense and dense_from < chunks:
        dense_end = _Search(tier, catalog, dense).prefix_end(dense_from, chunks)
    if not sparse:
        return Holdings(dense_end, None)
    ends = range(min(dense_end, wanted.stop - 1), wanted.start - 1, -1)
    return Holdings(dense_end, _Search(tier, catalog, sparse).best_points(ends))


class _Search:
    def __init__(self, tier: Tier, catalog: Catalog, groups: Sequence[int]) -> None:
        self._tier = tier
        self._catalog = catalog
        self._groups = groups

    def _with_last_records(self, ends: Sequence[int]) -> list[int]:
        """Those of `ends` for which each group has its last record. One round trip."""
        last = self._catalog.last_entry
        asked = [(end, e.key) for end in ends for group in self._groups if (e := last(group, end))]
        answers = self._tier.contains([key for _, key in asked]) if asked else []
        lacking = {end for (end, _), present in zip(asked, answers, strict=True) if not present}
        return [end for end in ends if end not in lacking]

    def prefix_end(self, start: int, chunks: int) -> int:
        """Tails are evicted first, so a tier holds a prefix. A hole may show only when read."""
        span = self._catalog.span
        low, high = start // span, chunks // span
        tried = [low + 1]  # Most requests miss at once.
        while low < high:
            present = self._with_last_records([spans * span for spans in tried])
            gap = next((spans for spans in tried if spans * span not in present), high + 1)
            low, high = max([low, *(spans for spans in tried if spans < gap)]), gap - 1
            stride = max((high - low) // _SEARCH_WIDTH, 1)
            tried = [*range(low + stride, high, stride), high]
        tails = range(max(low * span, start) + 1, min((low + 1) * span, chunks + 1))
        return max([start, low * span, *self._with_last_records(tails)])

    def best_points(self, ends: range) -> frozenset[int]:
        """The first of `ends`, which descend, at which all groups are whole."""
        span = self._catalog.span
        for size in _POINT_BATCHES if span == 1 else (span + 1,):
            candidates, ends = self._with_last_records(ends[:size]), ends[size:]
            if points := frozenset(islice(self._whole(candidates), _POINTS_REPORTED)):
                return points
        return frozenset()

    def _whole(self, candidates: Sequence[int]) -> Iterator[int]:
        """A record may also lie in the middle of another point's window."""
        layout, gaps = self._catalog.layout, dict.fromkeys(self._groups, -1)
        for end in candidates:
            needs = {g: layout.groups[g].needed_blocks(end * layout.chunk_tokens) for g in gaps}
            if any(gaps[group] in blocks for group, blocks in needs.items()):
                continue
            entries = [
                entry
                for group, blocks in needs.items()
                if blocks
                for entry in [*self._catalog.entries(group, blocks, blocks)][:-1]
            ]
            answers = self._tier.contains([entry.key for entry in entries]) if entries else []
            for entry, present in zip(entries, answers, strict=True):
                # A short first record is this point's own, and says nothing of the others.
                if not present and len(entry.blocks) == self._catalog.record_blocks(entry.group):
                    gaps[entry.group] = entry.blocks.start
            if all(answers):
                yield end
