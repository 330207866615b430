"""What the readers and writers of all kinds of record have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..format.catalog import Catalog
from ..tier import Tier
from ..work import Progress
from .pool_bytes import PoolBytes

_SEARCH_WIDTH = 16


@dataclass
class Mover:
    """For one job: one request's records, between one worker's pool and one tier."""

    tier: Tier
    catalog: Catalog
    pool: PoolBytes
    progress: Progress
    go_on: Callable[[], bool]

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self.tier.contains(keys) if keys else []

    def _discard_bad(self, key: bytes) -> None:
        self.progress.bad_records += 1
        if self.tier.settings.writes:
            self.tier.delete([key])


def stamp(used_ns: int, chunk: int) -> int:
    """A microsecond older for each chunk, so that tails are evicted before their prefixes."""
    return used_ns - 1000 * chunk


def last_present(low: int, high: int, are_present: Callable[[list[int]], list[bool]]) -> int:
    """The highest number up to `high` that is present, given that they are up to some point."""
    tried = [low + 1]  # Most requests miss at once.
    while low < high:
        answers = zip(tried, are_present(tried), strict=True)
        gap = next((number for number, is_present in answers if not is_present), high + 1)
        low, high = max([low, *(number for number in tried if number < gap)]), gap - 1
        stride = max((high - low) // _SEARCH_WIDTH, 1)
        tried = [*range(low + stride, high, stride), high]
    return low
