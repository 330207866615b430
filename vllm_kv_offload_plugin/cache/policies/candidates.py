"""The hazard policy's candidates, in arrays, so that they are valued many at a time."""

from collections.abc import Sequence

import numpy as np

from ..tree import Run
from .survival import FEATURES, SurvivalModel

# After a refit all values are out of date. They are renewed this many at a time.
_RENEWED_AT_ONCE = 1024
_COLUMNS = np.dtype(
    [("traits", np.int8, 1 + FEATURES), ("opened_at", np.float64), ("weight", np.float64)]
)


class Candidates:
    def __init__(self, model: SurvivalModel) -> None:
        self._model = model
        self._runs: list[Run] = []
        self._rows: dict[Run, int] = {}
        self._spells = np.zeros(64, _COLUMNS)
        self._values = np.zeros(64)
        self._valid_until = np.zeros(64)
        self._accounts = np.zeros(64, np.intp)
        self._unvalued: set[Run] = set()
        self._next_change = np.inf

    def __contains__(self, run: Run) -> bool:
        return run in self._rows

    def put(self, run: Run, traits: tuple[int, ...], opened_at: float, weight: float) -> None:
        row = self._rows.setdefault(run, len(self._runs))
        if row == len(self._runs):
            self._runs.append(run)
            if row == len(self._values):
                self._spells, self._values, self._valid_until, self._accounts = (
                    np.concatenate([column, column]) for column in self._columns()
                )
        self._spells[row] = traits, opened_at, weight
        self._accounts[row] = run.account
        self._unvalued.add(run)

    def _columns(self) -> list[np.ndarray]:
        return [self._spells, self._values, self._valid_until, self._accounts]

    def discard(self, run: Run) -> None:
        row = self._rows.pop(run, None)
        if row is None:
            return
        self._unvalued.discard(run)
        last = self._runs.pop()
        if last is not run:
            self._runs[row], self._rows[last] = last, row
            for column in self._columns():
                column[row] = column[len(self._runs)]

    def outdate(self) -> None:
        self._valid_until[:] = self._next_change = -np.inf

    def renew(self, now: float) -> None:
        """Value the new candidates, and some of those whose bucket or model has changed."""
        if not self._unvalued and now < self._next_change:
            return
        valid_until = self._valid_until[: len(self._runs)]
        new = np.fromiter(map(self._rows.__getitem__, self._unvalued), np.intp)
        self._unvalued.clear()
        rows = np.concatenate([new, np.flatnonzero(valid_until <= now)[:_RENEWED_AT_ONCE]])
        spells = self._spells[rows]
        opened_at = spells["opened_at"]
        values, until_age = self._model.values(spells["traits"], now - opened_at)
        self._values[rows] = values * spells["weight"]
        valid_until[rows] = opened_at + until_age
        self._next_change = valid_until.min(initial=np.inf)

    @property
    def unvalued(self) -> int:
        return len(self._unvalued)

    def lowest(self, accounts: Sequence[int] | None, now: float) -> tuple[Run, float] | None:
        """The oldest of the least valuable, among `accounts` or all."""
        self.renew(now)
        values = self._values[: len(self._runs)]
        if accounts is not None:
            values = np.where(np.isin(self._accounts[: len(values)], accounts), values, np.inf)
        value = values.min(initial=np.inf)
        if value == np.inf:
            return None
        tied = np.flatnonzero(values == value)
        return self._runs[tied[self._spells["opened_at"][tied].argmin()]], value
