"""Chooses what RAM or the device gives up. What is known goes before the policy's guesses."""

from collections.abc import Callable, Sequence

from ..policies.base import Policy
from .ranking import Rankings
from .tree import Run
from .worth import Worth


class Victims:
    """In this order: duplicates, finished conversations, the policy's choice, the queue's needs."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._duplicates: dict[Run, None] = {}
        self._finished = Rankings()
        self._awaited = Rankings()
        self.offered: set[Run] = set()
        self._withdrawals: dict[Run, Callable[[Run], None]] = {}
        """For the offered runs that are not left to the policy."""

    def is_duplicate(self, run: Run) -> bool:
        return run in self._duplicates

    def offer(self, run: Run, is_duplicate: bool = False) -> None:
        """`run` may be given up. A duplicate is one that the device has too."""
        self.discard(run)
        self.offered.add(run)
        if is_duplicate:
            self._duplicates[run] = None
            self._withdrawals[run] = self._duplicates.pop
        elif run.waiters:
            self._awaited.add(run, -_nearest_need(run))
            self._withdrawals[run] = self._awaited.discard
        elif run.is_finished:
            self._finished.add(run, run.last_used)
            self._withdrawals[run] = self._finished.discard
        else:
            self._policy.add_candidate(run)

    def discard(self, run: Run) -> None:
        if run in self.offered:
            self.offered.remove(run)
            self._withdrawals.pop(run, self._policy.remove_candidate)(run)

    def choose(
        self, accounts: Sequence[int], newcomer: Run | None, now: float, is_judged: bool = True
    ) -> Run | None:
        """None if there is no victim, or if `newcomer` is worth less than any.

        The policy can't decline one that `is_judged` no more, but the queue's needs still can.
        """
        if self._duplicates:  # The newest, since the device will keep that one longest.
            return next(reversed(self._duplicates))
        guess = newcomer if newcomer is not None and not newcomer.waiters else None
        if victim := self._finished.lowest(accounts):
            return victim
        if guess and guess.is_finished and is_judged:
            return None
        victim = self._policy.victim(accounts, guess if is_judged else None, now)
        if victim or guess:
            return victim
        victim = self._awaited.lowest(accounts)
        if victim and newcomer and _nearest_need(victim) <= _nearest_need(newcomer):
            return None
        return victim


class DeviceVictims:
    """The unspilled runs that have no unspilled child, and no running request."""

    def __init__(self, policy: Policy, worth: Worth) -> None:
        self._ranked, self._worth = Victims(policy), worth
        self._unranked: dict[Run, None] = {}
        """Many are used again before the device next needs a victim."""

    @property
    def offered(self) -> set[Run]:
        return self._ranked.offered | self._unranked.keys()

    def update(self, run: Run) -> None:
        self._ranked.discard(run)
        self._unranked.pop(run, None)
        if run.unspilled and not (run.unspilled_children or run.running):
            self._unranked[run] = None

    def choose(self, accounts: Sequence[int], now: float) -> Run | None:
        for run in self._unranked:
            run.worth = self._worth.of_branch(run)
            self._ranked.offer(run)
        self._unranked.clear()
        return self._ranked.choose(accounts, None, now)


def _nearest_need(run: Run) -> int:
    assert run.waiters
    return next(iter(run.waiters))
