"""Evicts the tail that was used longest ago."""

from collections import defaultdict
from collections.abc import Sequence

from ..prefixes.ranking import Ranking
from ..prefixes.tree import Run
from .base import Policy


class LruPolicy(Policy):
    def __init__(self, capacity_chunks: int, chunk_tokens: int) -> None:
        super().__init__(capacity_chunks, chunk_tokens)
        self._capacity_chunks = capacity_chunks
        self._by_account: defaultdict[int, Ranking] = defaultdict(Ranking)

    def may_join(self, upper: Run, lower: Run) -> bool:
        return True

    def add_candidate(self, run: Run) -> None:
        ranking = self._by_account[run.account]
        # Each level of priority is worth about one more trip through the cache.
        trip = run.priority and max(len(ranking) + 1, self._capacity_chunks // run.end)
        ranking.add(run, run.last_used + run.priority * trip)

    def remove_candidate(self, run: Run) -> None:
        self._by_account[run.account].discard(run)

    def victim(self, accounts: Sequence[int], newcomer: Run | None, now: float) -> Run | None:
        rankings = [ranking for account in accounts if (ranking := self._by_account[account])]
        return min(rankings, key=Ranking.lowest_rank).lowest() if rankings else None
