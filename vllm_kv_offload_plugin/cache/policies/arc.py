"""Megiddo and Modha's Adaptive Replacement Cache, on runs.

Chunks seen once are recent and the others frequent, each in LRU order. A target says how many
recent chunks to keep. A request for a chunk that one side evicted lately moves the target in
that side's favour.

The tree's history stands in for ARC's ghost lists: a run notes its side's eviction count, and
is a ghost until that count has grown by the list's length.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..context import ReqContext
from ..prefixes.tree import Run
from .base import Policy
from .lru import LruPolicy


@dataclass
class _Side:
    candidates: LruPolicy
    resident: int = 0
    evicted: int = 0


class ArcPolicy(Policy):
    def __init__(self, capacity_chunks: int, chunk_tokens: int) -> None:
        super().__init__(capacity_chunks, chunk_tokens)
        self.history_chunks = 2 * capacity_chunks
        self._recent, self._frequent = (
            _Side(LruPolicy(capacity_chunks, chunk_tokens)) for _ in range(2)
        )
        self._recent_target = 0.0

    def _side(self, run: Run) -> _Side:
        return self._frequent if run.sightings > 1 else self._recent

    def observe(self, path: Sequence[Run], context: ReqContext, now: float) -> None:
        for run in path:
            if run.note is not None:
                self._adapt(self._side(run), run.length - run.resident, evicted_at=run.note)
                run.note = None
            if run.sightings == 1:
                self._recent.resident -= run.resident
                self._frequent.resident += run.resident

    def _adapt(self, side: _Side, chunks: int, evicted_at: int) -> None:
        capacity = self._recent.resident + self._frequent.resident
        recent_ghosts = min(self._recent.evicted, self._frequent.resident)
        frequent_ghosts = min(self._frequent.evicted, capacity - recent_ghosts)
        own, other, sign = (
            (recent_ghosts, frequent_ghosts, 1)
            if side is self._recent
            else (frequent_ghosts, recent_ghosts, -1)
        )
        if side.evicted - evicted_at < own:
            target = self._recent_target + sign * chunks * max(1, other / own)
            self._recent_target = min(max(target, 0), capacity)

    def resized(self, run: Run, chunks: int) -> None:
        side = self._side(run)
        side.resident += chunks
        if chunks < 0:
            side.evicted -= chunks
            run.note = side.evicted

    def add_candidate(self, run: Run) -> None:
        self._side(run).candidates.add_candidate(run)

    def remove_candidate(self, run: Run) -> None:
        self._side(run).candidates.remove_candidate(run)

    def victim(self, accounts: Sequence[int], newcomer: Run | None, now: float) -> Run | None:
        recent = self._recent.candidates.victim(accounts, None, now)
        frequent = self._frequent.candidates.victim(accounts, None, now)
        if self._recent.resident > self._recent_target:
            return recent or frequent
        return frequent or recent
