"""Tenants' shares of the pool."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Account:
    """In frames. A run is charged to the tenant that stored it first."""

    number: int
    share: int
    used: int = 0


class Accounts:
    """One for each tenant with a quota. All other requests share account 0, and what is left."""

    def __init__(self, quotas: Mapping[str, int], total: int) -> None:
        self._named = {name: Account(n, share) for n, (name, share) in enumerate(quotas.items(), 1)}
        self.all = [Account(0, total - sum(quotas.values())), *self._named.values()]

    def of(self, tenant: str | None) -> Account:
        return self._named.get(tenant or "", self.all[0])

    def borrowers(self, frames: int) -> list[int]:
        """The accounts that would still have their share after giving up `frames`."""
        return [account.number for account in self.all if account.used - frames >= account.share]
