"""Tenants' shares of the pool."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Account:
    """In frames. A run is charged to the tenant that stored it first."""

    number: int
    share: int
    over_share: set[int]
    """Shared by all accounts. It has the number of each one that is over its share, if not more."""
    used: int = 0

    def charge(self, frames: int) -> None:
        self.used += frames
        if self.used > self.share:
            self.over_share.add(self.number)


class Accounts:
    """One for each tenant with a quota. All other requests share account 0, and what is left."""

    def __init__(self, quotas: Mapping[str, int], total: int) -> None:
        self._over_share: set[int] = set()
        shares = [total - sum(quotas.values()), *quotas.values()]
        self.all = [Account(number, share, self._over_share) for number, share in enumerate(shares)]
        self._named = dict(zip(quotas, self.all[1:], strict=True))

    def of(self, tenant: str | None) -> Account:
        return self._named.get(tenant or "", self.all[0])

    def borrowers(self, frames: int) -> list[int]:
        """The accounts that would still have their share after giving up `frames`."""
        excess = {n: self.all[n].used - self.all[n].share for n in sorted(self._over_share)}
        self._over_share.difference_update(n for n, borrowed in excess.items() if borrowed <= 0)
        return [number for number, borrowed in excess.items() if borrowed >= frames]
