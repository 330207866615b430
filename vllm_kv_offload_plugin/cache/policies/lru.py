"""Evicts the tail that was used longest ago."""

from collections.abc import Sequence

from ..prefixes.ranking import Rankings
from ..prefixes.tree import Run
from .base import Policy


class LruPolicy(Policy):
    def __init__(self, capacity_chunks: int, chunk_tokens: int) -> None:
        super().__init__(capacity_chunks, chunk_tokens)
        self._capacity_chunks = capacity_chunks
        self._rankings = Rankings()

    def may_join(self, upper: Run, lower: Run) -> bool:
        return True

    def add_candidate(self, run: Run) -> None:
        ranking = self._rankings.by_account[run.account]
        # Each level of priority is worth about one more trip through the cache.
        trip = run.priority and max(len(ranking) + 1, self._capacity_chunks // run.end)
        self._rankings.add(run, run.last_used + run.priority * trip)

    def remove_candidate(self, run: Run) -> None:
        self._rankings.discard(run)

    def victim(self, accounts: Sequence[int], newcomer: Run | None, now: float) -> Run | None:
        return self._rankings.lowest(accounts)
