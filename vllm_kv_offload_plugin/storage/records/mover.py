"""What the readers and writers of all kinds of record have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..format.catalog import Catalog
from ..tier import Tier
from ..work import Progress
from .pool_bytes import PoolBytes


@dataclass
class Mover:
    """For one job: one request's records, between one worker's pool and one tier."""

    tier: Tier
    catalog: Catalog
    pool: PoolBytes
    progress: Progress
    go_on: Callable[[], bool]

    def _discard_bad(self, keys: Sequence[bytes]) -> None:
        self.progress.bad_records += len(keys)
        if keys and self.tier.settings.writes:
            self.tier.delete(keys)


def stamp(used_ns: int, chunk: int) -> int:
    """A microsecond older for each chunk, so that tails are evicted before their prefixes."""
    return used_ns - 1000 * chunk
