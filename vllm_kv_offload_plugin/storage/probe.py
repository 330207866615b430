"""Finds how much of a request a tier holds, in a few round trips."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from ..cache.groups import Kind
from .format.catalog import Catalog
from .tier import Tier
from .work import Holdings, Search

_SEARCH_WIDTH = 16
# How far below the end of the attention KV to look for a window or state, in chunks.
_POINT_BATCHES = (16, 240, 768)
# More than the best point, in case another rank lacks that one.
_POINTS_REPORTED = 2


def probe(tier: Tier, catalog: Catalog, groups: Sequence[int], search: Search) -> Holdings:
    chunks, dense_from, wanted, request_tokens = search
    dense = [group for group in groups if catalog.layout.groups[group].kind is Kind.FULL]
    sparse = [group for group in groups if group not in dense]
    dense_end = chunks
    if dense and dense_from < chunks:
        dense_end = _Prober(tier, catalog, dense, request_tokens).prefix_end(dense_from, chunks)
    if not sparse:
        return Holdings(dense_end, None)
    ends = range(min(dense_end, wanted.stop - 1), wanted.start - 1, -1)
    prober, layout = _Prober(tier, catalog, sparse, request_tokens), catalog.layout
    points = prober.best_points(ends)
    reach = max((group.span_tokens for group in layout.groups if group.is_drafter), default=0)
    if reach and not points:  # A hit that ends a window before the request needs no drafter KV.
        below = (request_tokens - reach) // layout.chunk_tokens
        points = prober.best_points(range(min(below, ends.start), ends.stop, -1))
    return Holdings(dense_end, points)


class _Prober:
    def __init__(
        self, tier: Tier, catalog: Catalog, groups: Sequence[int], request_tokens: int
    ) -> None:
        self._tier = tier
        self._catalog = catalog
        self._groups = groups
        self._request_tokens = request_tokens

    def _with_last_records(self, ends: Sequence[int]) -> list[int]:
        """Those of `ends` for which each group has its last record. One round trip."""
        last = partial(self._catalog.last_entry, request_tokens=self._request_tokens)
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
            tokens, length = end * layout.chunk_tokens, self._request_tokens
            if any(gaps[g] in layout.groups[g].needed_blocks(tokens, length) for g in gaps):
                continue
            entries = [e for g in gaps for e in self._catalog.needed_entries(g, end, length)[:-1]]
            answers = self._tier.contains([entry.key for entry in entries]) if entries else []
            for entry, present in zip(entries, answers, strict=True):
                # A short first record is this point's own, and says nothing of the others.
                if not present and len(entry.blocks) == self._catalog.record_blocks(entry.group):
                    gaps[entry.group] = entry.blocks.start
            if all(answers):
                yield end
