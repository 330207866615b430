"""Finds how much of a request a tier holds in plain records, in a few round trips."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ..work import Search
from .mover import Mover, last_present

# How far below the end of the attention KV to look for a window or state, in chunks.
_POINT_BATCHES = (16, 240, 768)
# More than the best point, in case another rank lacks that one.
_POINTS_REPORTED = 2


class PlainProbe(Mover):
    def reach(self, group: int, start: int, stop: int, is_expected: Callable[[], bool]) -> int:
        """How far engines of format version 1 have stored a group of full attention."""
        span = self.catalog.span

        def are_present(counts: list[int]) -> list[bool]:
            present = self._with_last_records([group], [spans * span for spans in counts])
            return [spans * span in present for spans in counts]

        spans = last_present(start // span, stop // span, are_present)
        # Each shorter form of the next record has a name of its own, and would cost a request.
        short = range(max(spans * span, start) + 1, min((spans + 1) * span, stop + 1))
        is_likely = short and (spans > start // span or is_expected())
        found = self._with_last_records([group], short) if is_likely else []
        return max(start, spans * span, *found)

    def resume_points(self, groups: list[int], search: Search, dense_end: int) -> frozenset[int]:
        """The last few ends up to `dense_end` for which the tier has the windows and states."""
        ends = range(min(dense_end, search.wanted.stop - 1), search.wanted.start - 1, -1)
        layout, length = self.catalog.layout, search.request_tokens
        points = self._best_points(groups, ends, length)
        reach = max((group.span_tokens for group in layout.groups if group.is_drafter), default=0)
        if reach and not points:  # A hit that ends a window before the request needs no drafter KV.
            below = (length - reach) // layout.chunk_tokens
            points = self._best_points(groups, range(min(below, ends.start), ends.stop, -1), length)
        return points

    def _with_last_records(
        self, groups: list[int], ends: Sequence[int], length: int = 0
    ) -> list[int]:
        """Those of `ends` for which each group has its last record. One round trip."""
        last = self.catalog.last_entry
        asked = [(end, e.key) for end in ends for g in groups if (e := last(g, end, length))]
        answers = self.contains([key for _, key in asked])
        lacking = {end for (end, _), present in zip(asked, answers, strict=True) if not present}
        return [end for end in ends if end not in lacking]

    def _best_points(self, groups: list[int], ends: range, length: int) -> frozenset[int]:
        """The first of `ends`, which descend, at which all groups are whole."""
        span = self.catalog.span
        for size in _POINT_BATCHES if span == 1 else (span + 1,):
            likely, ends = self._with_last_records(groups, ends[:size], length), ends[size:]
            if points := frozenset(islice(self._whole(groups, likely, length), _POINTS_REPORTED)):
                return points
        return frozenset()

    def _whole(self, groups: list[int], ends: Sequence[int], length: int) -> Iterator[int]:
        """A record may also lie in the middle of another point's window."""
        catalog, layout, gaps = self.catalog, self.catalog.layout, dict.fromkeys(groups, -1)
        for end in ends:
            tokens = end * layout.chunk_tokens
            if any(gaps[g] in layout.groups[g].needed_blocks(tokens, length) for g in gaps):
                continue
            entries = [e for g in gaps for e in catalog.needed_entries(g, end, length)[:-1]]
            answers = self.contains([entry.key for entry in entries])
            for entry, present in zip(entries, answers, strict=True):
                # A short first record is this point's own, and says nothing of the others.
                if not present and len(entry.blocks) == catalog.record_blocks(entry.group):
                    gaps[entry.group] = entry.blocks.start
            if all(answers):
                yield end
