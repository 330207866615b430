"""Tenants' shares of the pool."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Account:
    """In frames. A run is charged to the tenant that stored it first."""

    number: int
    share: int
    borrows_at: int
    """With so much in use, it would still have its share after giving up a chunk."""
    borrowers: list[int]
    """The sorted numbers of such accounts. All accounts keep this one list up to date."""
    used: int = 0

    def charge(self, frames: int) -> None:
        borrowed = self.used >= self.borrows_at
        self.used += frames
        if self.used >= self.borrows_at:
            if not borrowed:
                insort(self.borrowers, self.number)
        elif borrowed:
            del self.borrowers[bisect_left(self.borrowers, self.number)]


class Accounts:
    """One for each tenant with a quota. All other requests share account 0, and what is left."""

    def __init__(self, quotas: Mapping[str, int], total: int, chunk_frames: int) -> None:
        self.borrowers: list[int] = []
        # The cache has less than the whole pool where some is kept for slots in transit.
        promised = max(sum(quotas.values()), total, 1)
        reserved = [quota * total // promised for quota in quotas.values()]
        shares = [total - sum(reserved), *reserved]
        self.all = [
            Account(number, share, share + chunk_frames, self.borrowers)
            for number, share in enumerate(shares)
        ]
        self._named = dict(zip(quotas, self.all[1:], strict=True))

    def of(self, tenant: str | None) -> Account:
        return self._named.get(tenant or "", self.all[0])
