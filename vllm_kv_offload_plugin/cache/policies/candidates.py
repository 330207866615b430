"""The hazard policy's candidates, in arrays, so that they are valued many at a time."""

import heapq
from collections.abc import Sequence

import numpy as np

from ..prefixes.tree import Run
from .survival import FEATURES, SurvivalModel

# After a refit all values are out of date. A step renews this many, or values as many new ones.
_RENEWED_AT_ONCE = 512
_VALUED_SINGLY = 2
# One pass over all candidates finds this many of the lowest.
_SHORTLISTED = 128
_COLUMNS = np.dtype(
    [("traits", np.void, 1 + FEATURES), ("opened_at", float), ("pace", float), ("weight", float)]
)
_NONE_LISTED = (-np.inf, -np.inf)


class Candidates:
    def __init__(self, model: SurvivalModel) -> None:
        self._model = model
        self._runs: dict[int, Run] = {}  # By row. The garbage collector would visit a list.
        self._rows: dict[Run, int] = {}
        self._spells = np.zeros(64, _COLUMNS)
        self._values = np.zeros(64)
        self._valid_until = np.zeros(64)
        self._accounts = np.zeros(64, np.intp)
        self._unvalued: dict[Run, tuple[bytes, float, float, float]] = {}
        """Their rows are yet to be written. Many are discarded first, at almost no cost."""
        self._next_change = np.inf
        self._may_renew = True
        self._shortlist: list[tuple[float, float, int]] = []
        """A heap of (value, opened at, row), of all up to the ceiling. Some are stale."""
        self._ceiling = _NONE_LISTED
        self._left_out: set[int] = set()
        """Accounts whose candidates may be missing from the shortlist, as they weren't wanted."""

    def __len__(self) -> int:
        return len(self._runs)

    def put(self, run: Run, traits: bytes, opened_at: float, pace: float, weight: float) -> None:
        self._runs[self._rows.setdefault(run, len(self._runs))] = run
        self._unvalued[run] = traits, opened_at, pace, weight

    def _write_rows(self) -> list[int]:
        """Returns the rows of the candidates that are new."""
        while len(self._runs) > len(self._values):
            self._spells, self._values, self._valid_until, self._accounts = (
                np.concatenate([column, column]) for column in self._columns()
            )
        rows = []
        for run, spell in self._unvalued.items():
            rows.append(row := self._rows[run])
            self._spells[row], self._accounts[row] = spell, run.account
        self._unvalued.clear()
        return rows

    def _columns(self) -> list[np.ndarray]:
        return [self._spells, self._values, self._valid_until, self._accounts]

    def discard(self, run: Run) -> None:
        row = self._rows.pop(run, None)
        if row is None:
            return
        self._unvalued.pop(run, None)
        end, last = self._runs.popitem()
        if last is run:
            return
        self._runs[row], self._rows[last] = last, row
        if last not in self._unvalued:
            for column in self._columns():
                column[row] = column[end]
            self._offer(row)

    def begin_step(self, now: float, is_model_new: bool) -> None:
        self._may_renew = True
        if is_model_new:
            self._valid_until[:] = self._next_change = -np.inf
        elif len(self._unvalued) >= _RENEWED_AT_ONCE:
            self._renew(now)  # Or they would all be valued at the first eviction.

    def _is_due(self, now: float) -> bool:
        return self._may_renew and now >= self._next_change

    def _renew(self, now: float) -> None:
        """Value the new candidates, and some of those whose bucket or model has changed."""
        rows = self._write_rows()
        valid_until = self._valid_until[: len(self._runs)]
        if is_due := self._is_due(now):
            self._may_renew = False
            rows += np.flatnonzero(valid_until <= now)[:_RENEWED_AT_ONCE].tolist()
        if len(rows) > _VALUED_SINGLY:
            self._value_together(np.array(rows), now)
        else:
            for row in rows:
                self._value_singly(row, now)
        if is_due:
            self._next_change = valid_until.min(initial=np.inf)

    def _value_together(self, rows: np.ndarray, now: float) -> None:
        spells = self._spells[rows]
        opened_at, pace = spells["opened_at"], spells["pace"]
        traits = spells["traits"][:, None].view(np.int8)
        values, until_age = self._model.values(traits, (now - opened_at) * pace)
        values = self._values[rows] = values * spells["weight"]
        valid_until = self._valid_until[rows] = opened_at + until_age / pace
        self._next_change = min(self._next_change, valid_until.min())
        for row in rows[values <= self._ceiling[0]].tolist():
            self._offer(row)

    def _value_singly(self, row: int, now: float) -> None:
        traits, opened_at, pace, weight = self._spells[row].item()
        value, until_age = self._model.value(traits, (now - opened_at) * pace)
        valid_until = self._valid_until[row] = opened_at + until_age / pace
        self._values[row] = value * weight
        self._next_change = min(self._next_change, valid_until)
        self._offer(row)

    def lowest(self, accounts: Sequence[int], now: float) -> tuple[Run, float] | None:
        """The oldest of the least valuable, among those of `accounts`."""
        if self._unvalued or self._is_due(now):
            self._renew(now)
        if self._left_out and (wanted_again := self._left_out.intersection(accounts)):
            self._take_back(wanted_again)
        while self._shortlist or self._list_lowest(accounts):
            value, opened_at, row = self._shortlist[0]
            if row < len(self._runs) and self._standing(row) == (value, opened_at):
                if (account := self._accounts.item(row)) in accounts:
                    return self._runs[row], value
                self._left_out.add(account)
            heapq.heappop(self._shortlist)
        return None

    def _take_back(self, accounts: set[int]) -> None:
        self._left_out -= accounts
        rows = np.flatnonzero(self._values[: len(self._runs)] <= self._ceiling[0])
        rows = rows[np.isin(self._accounts[rows], list(accounts))]
        if len(rows) > _SHORTLISTED:
            self._shortlist, self._ceiling = [], _NONE_LISTED
        else:
            for row in rows.tolist():
                self._offer(row)

    def _standing(self, row: int) -> tuple[float, float]:
        return self._values.item(row), self._spells["opened_at"].item(row)

    def _offer(self, row: int) -> None:
        if self._values.item(row) > self._ceiling[0]:
            return
        if len(self._shortlist) > 4 * _SHORTLISTED:
            self._shortlist, self._ceiling = [], _NONE_LISTED
        elif (standing := self._standing(row)) <= self._ceiling:
            heapq.heappush(self._shortlist, (*standing, row))

    def _list_lowest(self, accounts: Sequence[int]) -> bool:
        """Returns whether there are any."""
        owners, rows = self._accounts[: len(self._runs)], np.arange(len(self._runs))
        self._left_out = set(np.bincount(owners).nonzero()[0].tolist()).difference(accounts)
        if self._left_out:
            rows = rows[np.isin(owners, accounts)]
        if len(rows) > _SHORTLISTED:
            values = self._values[rows]
            rows = rows[values <= np.partition(values, _SHORTLISTED)[_SHORTLISTED]]
        values, opened_at = self._values[rows], self._spells["opened_at"][rows]
        order = np.lexsort((opened_at, values))[:_SHORTLISTED]
        columns = (column[order].tolist() for column in (values, opened_at, rows))
        self._shortlist = list(zip(*columns, strict=True))
        self._ceiling = self._shortlist[-1][:2] if self._shortlist else _NONE_LISTED
        return bool(self._shortlist)
