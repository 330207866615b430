"""Finds the windows and states of conversations' earlier turns, which go before all else."""

from collections.abc import Iterator, Sequence

from ..groups import KVLayout
from .tree import HIT, Run


class Superseded:
    def __init__(self, layout: KVLayout) -> None:
        self._groups = [group for group in layout.groups if group.is_sparse]
        self._chunk_tokens = layout.chunk_tokens
        self.points: dict[Run, int] = {}
        """For each run that holds some: the chunk at which its conversation now resumes."""

    def moved_on(self, tip: Run, point: int) -> None:
        """A conversation now resumes at `point`.

        Points at forks stay, since other conversations start from them. A single other branch
        that RAM does not hold is likely the end of a prompt that the next turn has rewritten.
        """
        for run in reversed(tip.path()):
            if run.resident_children > 1 or len(run.children) > 2:
                point = min(point, run.end)
            self.discard(run)
            if run.start < point and any(self._outdated(run, point)):
                self.points[run] = point

    def discard(self, run: Run) -> None:
        self.points.pop(run, None)

    def joined(self, upper: Run, lower: Run) -> None:
        if point := self.points.pop(upper, None):
            self.points.setdefault(lower, point)

    def take(self, accounts: Sequence[int]) -> tuple[Run, Iterator[tuple[int, int]]] | None:
        """The oldest run of these accounts, and for each group, where its outdated blocks stop."""
        run = next((run for run in self.points if run.account in accounts), None)
        return (run, self._outdated(run, self.points.pop(run))) if run else None

    def _outdated(self, run: Run, point: int) -> Iterator[tuple[int, int]]:
        for group in self._groups if run.resident else ():
            held, needed = run.groups[group.index], group.needed_blocks(point * self._chunk_tokens)
            stop = min(needed.start - run.start * held.units.chunk_blocks, len(held.states))
            if stop > 0 and held.states.find(HIT, 0, stop) >= 0:
                yield group.index, stop
