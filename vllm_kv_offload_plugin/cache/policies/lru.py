"""Evicts the tail that was used longest ago."""

from ..ranking import Ranking
from ..tree import Run
from .base import Policy


class LruPolicy(Policy):
    def __init__(self, capacity_chunks: int) -> None:
        super().__init__(capacity_chunks)
        self._candidates = Ranking()

    def add_candidate(self, run: Run) -> None:
        self._candidates.add(run, run.last_used)

    def remove_candidate(self, run: Run) -> None:
        self._candidates.discard(run)

    def victim(self, newcomer: Run, now: float) -> Run | None:
        return self._candidates.lowest()
