"""Chooses what RAM gives up. What is known for certain goes before the policy's guesses."""

from collections import defaultdict
from collections.abc import Sequence

from .policies.base import Policy
from .ranking import Ranking
from .tree import Run


class Victims:
    """Runs that the device holds too go first. Those that a queued request needs go last."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.trusts_device = False
        """Whether a parked run counts as a duplicate."""
        self._duplicates: dict[Run, None] = {}
        self._awaited: dict[Run, Ranking] = {}
        self._awaited_by_account: defaultdict[int, Ranking] = defaultdict(Ranking)

    def offer(self, run: Run) -> None:
        """`run` may be evicted."""
        is_duplicate = self.trusts_device and run.parked
        if not (is_duplicate or run.waiters):
            self._withdraw_own(run)
            self._policy.add_candidate(run)
            return
        self.withdraw(run)
        if is_duplicate:
            self._duplicates[run] = None
        else:
            ranking = self._awaited[run] = self._awaited_by_account[run.account]
            ranking.add(run, -_nearest_need(run))

    def withdraw(self, run: Run) -> None:
        self._withdraw_own(run)
        self._policy.remove_candidate(run)

    def _withdraw_own(self, run: Run) -> None:
        self._duplicates.pop(run, None)
        if ranking := self._awaited.pop(run, None):
            ranking.discard(run)

    def choose(
        self, accounts: Sequence[int], newcomer: Run | None, now: float, is_judged: bool = True
    ) -> Run | None:
        """None if there is no victim, or if `newcomer` is worth less than any.

        The policy can't decline one that `is_judged` no more, but the queue's needs still can.
        """
        if self._duplicates:  # The newest, since the device will keep that one longest.
            return next(reversed(self._duplicates))
        return self._choose_a_loss(accounts, newcomer, now, is_judged)

    def would_decline(self, newcomer: Run, now: float) -> bool:
        """Whether it is worth less than all that only RAM holds."""
        return self._peek(newcomer, now) is None and self._peek(None, now) is not None

    def _peek(self, newcomer: Run | None, now: float) -> Run | None:
        victim = self._choose_a_loss([0], newcomer, now, is_judged=True)
        if victim is not None and victim not in self._awaited:
            self._policy.add_candidate(victim)  # A policy may have struck it off its own list.
        return victim

    def _choose_a_loss(
        self, accounts: Sequence[int], newcomer: Run | None, now: float, is_judged: bool
    ) -> Run | None:
        is_guess = newcomer is not None and not newcomer.waiters
        victim = self._policy.victim(accounts, newcomer if is_guess and is_judged else None, now)
        if victim is not None or is_guess or not self._awaited:
            return victim
        rankings = filter(None, map(self._awaited_by_account.get, accounts))
        ranking = min(rankings, key=Ranking.lowest_rank, default=None)
        if ranking is None or (newcomer and -ranking.lowest_rank() <= _nearest_need(newcomer)):
            return None
        return ranking.lowest()


def _nearest_need(run: Run) -> int:
    assert run.waiters
    return next(iter(run.waiters))
