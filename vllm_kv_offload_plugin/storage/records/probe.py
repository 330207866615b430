"""Finds how much of a request a tier holds in plain records, in a few round trips."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

from ..format.catalog import Catalog
from ..tier import Tier
from ..work import Search

_SEARCH_WIDTH = 16
# How far below the end of the attention KV to look for a window or state, in chunks.
_POINT_BATCHES = (16, 240, 768)
# More than the best point, in case another rank lacks that one.
_POINTS_REPORTED = 2


def last_present(low: int, high: int, are_present: Callable[[list[int]], list[bool]]) -> int:
    """The highest number up to `high` that is present, given that they are up to some point."""
    tried = [low + 1]  # Most requests miss at once.
    while low < high:
        answers = zip(tried, are_present(tried), strict=True)
        gap = next((number for number, is_present in answers if not is_present), high + 1)
        low, high = max([low, *(number for number in tried if number < gap)]), gap - 1
        stride = max((high - low) // _SEARCH_WIDTH, 1)
        tried = [*range(low + stride, high, stride), high]
    return low


def plain_reach(
    tier: Tier, catalog: Catalog, group: int, start: int, stop: int, is_expected: Callable[[], bool]
) -> int:
    """How far engines of format version 1 have stored a group of full attention."""
    prober, span = _Prober(tier, catalog, [group], 0), catalog.span

    def are_present(counts: list[int]) -> list[bool]:
        present = prober.with_last_records([spans * span for spans in counts])
        return [spans * span in present for spans in counts]

    spans = last_present(start // span, stop // span, are_present)
    # Each shorter form of the next record has a name of its own, and would cost a request.
    short = range(max(spans * span, start) + 1, min((spans + 1) * span, stop + 1))
    is_likely = short and (spans > start // span or is_expected())
    return max([start, spans * span, *(prober.with_last_records(short) if is_likely else ())])


def resume_points(
    tier: Tier, catalog: Catalog, groups: Sequence[int], search: Search, dense_end: int
) -> frozenset[int]:
    """The last few ends up to `dense_end` for which the tier has the windows and states."""
    ends = range(min(dense_end, search.wanted.stop - 1), search.wanted.start - 1, -1)
    prober, layout = _Prober(tier, catalog, groups, search.request_tokens), catalog.layout
    points = prober.best_points(ends)
    reach = max((group.span_tokens for group in layout.groups if group.is_drafter), default=0)
    if reach and not points:  # A hit that ends a window before the request needs no drafter KV.
        below = (search.request_tokens - reach) // layout.chunk_tokens
        points = prober.best_points(range(min(below, ends.start), ends.stop, -1))
    return points


class _Prober:
    def __init__(
        self, tier: Tier, catalog: Catalog, groups: Sequence[int], request_tokens: int
    ) -> None:
        self._tier = tier
        self._catalog = catalog
        self._groups = groups
        self._request_tokens = request_tokens

    def with_last_records(self, ends: Sequence[int]) -> list[int]:
        """Those of `ends` for which each group has its last record. One round trip."""
        last = partial(self._catalog.last_entry, request_tokens=self._request_tokens)
        asked = [(end, e.key) for end in ends for group in self._groups if (e := last(group, end))]
        answers = self._tier.contains([key for _, key in asked]) if asked else []
        lacking = {end for (end, _), present in zip(asked, answers, strict=True) if not present}
        return [end for end in ends if end not in lacking]

    def best_points(self, ends: range) -> frozenset[int]:
        """The first of `ends`, which descend, at which all groups are whole."""
        span = self._catalog.span
        for size in _POINT_BATCHES if span == 1 else (span + 1,):
            candidates, ends = self.with_last_records(ends[:size]), ends[size:]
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
