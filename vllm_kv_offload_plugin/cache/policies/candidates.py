"""Finds the least valuable of the hazard policy's candidates, whose values change with age.

Each has a floor: its value when it was last asked, for as long as the model says that it won't
fall. So most need no attention as they age. Only the one with the lowest floor is asked again.
"""

import heapq
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ..prefixes.tree import Run
from .survival import SurvivalModel

# After a refit all floors are out of date. A step renews this many, or values as many new ones.
_RENEWED_AT_ONCE = 192
# One pass over all candidates finds this many of the lowest.
_SHORTLISTED = 128
_FLOOR, _OPENED_AT, _VALID_UNTIL, _ACCOUNT = range(4)
_NONE_LISTED = (-np.inf, -np.inf)


class _Candidate(Struct, gc=False, eq=False):
    run: Run
    traits: bytes
    opened_at: float
    pace: float
    weight: float
    row: int = -1
    floor: float = 0.0


class Candidates:
    def __init__(self, model: SurvivalModel) -> None:
        self._model = model
        self._all: dict[Run, _Candidate] = {}
        self._unvalued: dict[Run, _Candidate] = {}
        """They have no row yet. Many are discarded first, at almost no cost."""
        self._rows: dict[int, _Candidate] = {}  # The garbage collector would visit a list.
        self._table = np.zeros((4, 64))
        """What a search needs of each row."""
        self._next_change = np.inf
        self._renewals_left = _RENEWED_AT_ONCE
        self._shortlist: list[tuple[float, float, int]] = []
        """A heap of (floor, opened at, row), of all up to the ceiling. Some are stale."""
        self._ceiling = _NONE_LISTED
        self._left_out: set[int] = set()
        """Accounts whose candidates may be missing from the shortlist, as they weren't wanted."""

    def __len__(self) -> int:
        return len(self._all)

    def put(self, run: Run, traits: bytes, opened_at: float, pace: float, weight: float) -> None:
        self.discard(run)
        self._all[run] = self._unvalued[run] = _Candidate(run, traits, opened_at, pace, weight)

    def discard(self, run: Run) -> None:
        gone = self._all.pop(run, None)
        if gone is None or self._unvalued.pop(run, None) is gone:
            return
        end, last = self._rows.popitem()
        if last is not gone:
            self._rows[gone.row], last.row = last, gone.row
            self._table[:, gone.row] = self._table[:, end]
            self._offer(last)

    def begin_step(self, now: float, is_model_new: bool) -> None:
        self._renewals_left = _RENEWED_AT_ONCE
        if is_model_new:
            self._table[_VALID_UNTIL] = self._next_change = -np.inf
        elif len(self._unvalued) >= _RENEWED_AT_ONCE:
            self._value_new(now)  # Or they would all be valued at the first eviction.

    def _value_new(self, now: float) -> None:
        while len(self._all) > self._table.shape[1]:
            self._table = np.hstack([self._table, self._table])
        for new in self._unvalued.values():
            new.row = len(self._rows)
            self._rows[new.row] = new
            self._table[_OPENED_AT, new.row] = new.opened_at
            self._table[_ACCOUNT, new.row] = new.run.account
            self._set_floor(new, *self._value(new, now))
        self._unvalued.clear()

    def _renew(self, now: float) -> None:
        """Some of the floors that their age or a new model has outdated."""
        valid_until = self._table[_VALID_UNTIL, : len(self._rows)]
        due = np.flatnonzero(valid_until <= now)[: self._renewals_left].tolist()
        self._renewals_left -= len(due)
        for candidate in map(self._rows.__getitem__, due):
            self._set_floor(candidate, *self._value(candidate, now))
        self._next_change = float(valid_until.min(initial=np.inf))

    def _value(self, candidate: _Candidate, now: float) -> tuple[float, float]:
        opened_at, pace = candidate.opened_at, candidate.pace
        value, until_age = self._model.value(candidate.traits, (now - opened_at) * pace)
        return value * candidate.weight, opened_at + until_age / pace

    def _set_floor(self, candidate: _Candidate, floor: float, valid_until: float) -> None:
        candidate.floor = self._table[_FLOOR, candidate.row] = floor
        self._table[_VALID_UNTIL, candidate.row] = valid_until
        self._next_change = min(self._next_change, valid_until)
        self._offer(candidate)

    def lowest(self, accounts: Sequence[int], now: float) -> tuple[Run, float] | None:
        """The oldest of the least valuable, among those of `accounts`."""
        if self._unvalued:
            self._value_new(now)
        if self._renewals_left and now >= self._next_change:
            self._renew(now)
        if self._left_out and (wanted_again := self._left_out.intersection(accounts)):
            self._take_back(wanted_again)
        while first := self._first(accounts):
            value, valid_until = self._value(first, now)
            if value <= first.floor or not self._renewals_left:
                return first.run, value
            self._renewals_left -= 1
            self._set_floor(first, value, valid_until)
        return None

    def _first(self, accounts: Sequence[int]) -> _Candidate | None:
        while self._shortlist or self._list_lowest(accounts):
            floor, opened_at, row = self._shortlist[0]
            first = self._rows.get(row)
            if first and first.floor == floor and first.opened_at == opened_at:
                if (account := int(self._table.item(_ACCOUNT, row))) in accounts:
                    return first
                self._left_out.add(account)
            heapq.heappop(self._shortlist)
        return None

    def _take_back(self, accounts: set[int]) -> None:
        self._left_out -= accounts
        rows = np.flatnonzero(self._table[_FLOOR, : len(self._rows)] <= self._ceiling[0])
        rows = rows[np.isin(self._table[_ACCOUNT, rows], list(accounts))]
        if len(rows) > _SHORTLISTED:
            self._shortlist, self._ceiling = [], _NONE_LISTED
        else:
            for row in rows.tolist():
                self._offer(self._rows[row])

    def _offer(self, candidate: _Candidate) -> None:
        if (standing := (candidate.floor, candidate.opened_at)) > self._ceiling:
            return
        if len(self._shortlist) > 4 * _SHORTLISTED:
            self._shortlist, self._ceiling = [], _NONE_LISTED
        else:
            heapq.heappush(self._shortlist, (*standing, candidate.row))

    def _list_lowest(self, accounts: Sequence[int]) -> bool:
        """Returns whether there are any."""
        floors, opened_at, _, owners = self._table[:, : len(self._rows)]
        rows, owners = np.arange(len(owners)), owners.astype(np.intp)
        self._left_out = set(np.bincount(owners).nonzero()[0].tolist()).difference(accounts)
        if self._left_out:
            rows = rows[np.isin(owners, accounts)]
        if len(rows) > _SHORTLISTED:
            rows = rows[floors[rows] <= np.partition(floors[rows], _SHORTLISTED)[_SHORTLISTED]]
        rows = rows[np.lexsort((opened_at[rows], floors[rows]))[:_SHORTLISTED]]
        columns = floors[rows].tolist(), opened_at[rows].tolist(), rows.tolist()
        self._shortlist = list(zip(*columns, strict=True))
        self._ceiling = self._shortlist[-1][:2] if self._shortlist else _NONE_LISTED
        return bool(self._shortlist)
