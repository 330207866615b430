"""Runs in order of a rank, lowest first."""

from bisect import bisect_left, insort
from itertools import count

from .tree import Run


class Ranking:
    """A sorted list. Unlike a heap it removes any entry at once, so none goes stale."""

    def __init__(self) -> None:
        self._sorted: list[tuple[float, int, Run]] = []
        self._keys: dict[Run, tuple[float, int]] = {}
        self._serial = count()

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, run: Run, rank: float) -> None:
        """Among equal ranks, the run added first is the lowest."""
        self.discard(run)
        key = self._keys[run] = (rank, next(self._serial))
        insort(self._sorted, (*key, run))

    def discard(self, run: Run) -> None:
        if (key := self._keys.pop(run, None)) is not None:
            del self._sorted[bisect_left(self._sorted, key)]

    def lowest(self) -> Run | None:
        return self._sorted[0][2] if self._sorted else None

    def lowest_rank(self) -> float:
        return self._sorted[0][0]
