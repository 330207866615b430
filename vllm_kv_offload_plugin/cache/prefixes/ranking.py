"""Runs in order of a rank, lowest first."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from .tree import Run

# A place is the rank, with room below it to order equal ranks.
_TIE_BITS = 20


class Ranking:
    """A sorted array. Unlike a heap it removes any entry at once, so none goes stale.

    It holds nothing that the garbage collector has to visit.
    """

    def __init__(self) -> None:
        self._sorted = array("q")
        self._runs: dict[int, Run] = {}
        self._places: dict[Run, int] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, run: Run, rank: int) -> None:
        """Among equal ranks, the run added first is the lowest."""
        self.discard(run)
        place = rank << _TIE_BITS
        if higher := bisect_left(self._sorted, (rank + 1) << _TIE_BITS):
            place = max(place, self._sorted[higher - 1] + 1)
        while place in self._runs:
            place, higher = place + 1, higher + 1
        self._sorted.insert(higher, place)
        self._runs[place], self._places[run] = run, place

    def discard(self, run: Run) -> None:
        if (place := self._places.pop(run, None)) is not None:
            del self._sorted[bisect_left(self._sorted, place)], self._runs[place]

    def lowest(self) -> Run | None:
        return self._runs[self._sorted[0]] if self._sorted else None

    def lowest_rank(self) -> int:
        return self._sorted[0] >> _TIE_BITS


class Rankings:
    """One for each account."""

    def __init__(self) -> None:
        self.by_account: defaultdict[int, Ranking] = defaultdict(Ranking)
        self._places: dict[Run, Ranking] = {}

    def add(self, run: Run, rank: int) -> None:
        ranking = self._places[run] = self.by_account[run.account]
        ranking.add(run, rank)

    def discard(self, run: Run) -> None:
        if ranking := self._places.pop(run, None):
            ranking.discard(run)

    def lowest(self, accounts: Sequence[int]) -> Run | None:
        rankings = [own for n in accounts if (own := self.by_account[n])] if self._places else []
        return min(rankings, key=Ranking.lowest_rank).lowest() if rankings else None
