"""What the cache asks of an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..context import ReqContext
from ..prefixes.tree import Run


class Policy(ABC):
    """Chooses which run of chunks gives up its tail. It runs on the scheduler's thread.

    Only candidates can be chosen: resident runs that no request uses and that have nothing
    resident below them. So no policy can evict what is in use, or leave a hole in a prefix.
    Nor are runs candidates that the device holds too, that a waiting request needs, or whose
    conversation is said to be finished.

    A policy may read a run's `start`, `end`, `resident`, `sightings`, `last_used`, `priority`,
    `account` and `worth`, and keep what it likes in its `note`. A reset makes a new policy.
    """

    def __init__(self, capacity_chunks: int, chunk_tokens: int) -> None:
        self.history_chunks = 0
        """How many chunks the cache should remember beyond the resident ones."""

    @abstractmethod
    def add_candidate(self, run: Run) -> None:
        """`run` is a candidate, and may have been one already."""

    @abstractmethod
    def remove_candidate(self, run: Run) -> None:
        """`run` is not a candidate, and may never have been one."""

    @abstractmethod
    def victim(self, accounts: Sequence[int], newcomer: Run | None, now: float) -> Run | None:
        """A candidate of one of `accounts`, or None if there is none.

        With a `newcomer`, None may also mean that it is worth less than all of them, and should
        not be stored. The cache may ask without evicting, and then adds the candidate again.
        """

    def observe(self, path: Sequence[Run], context: ReqContext, now: float) -> None:  # noqa: B027
        """See a request once, device hits included, before its runs count the sighting."""

    def answered(self, path: Sequence[Run], now: float) -> None:  # noqa: B027
        """The request on this path has finished. None of its runs is a candidate yet."""

    def may_join(self, upper: Run, lower: Run) -> bool:
        """Whether `lower` may take in its parent, and keep its own `note` and `sightings`.

        It is asked after `observe`. Without it, a chat's request costs more with each turn.
        """
        return False

    def for_device(self) -> "Policy | None":
        """What orders the runs that the device's own cache holds. None is for LRU.

        It gets only `add_candidate`, `remove_candidate` and `victim`, and shares the runs' notes.
        """
        return None

    def value(self, run: Run, now: float) -> float:
        """How much a run is worth beside others. A tier with a write budget takes the best."""
        return 2.0**run.priority

    def expected(self, branch: Sequence[Run], in_s: float, now: float) -> None:  # noqa: B027
        """A client says that the conversation on these runs returns in about so many seconds."""

    def extended(self, run: Run) -> None:  # noqa: B027
        """A request's answer now reaches to the end of `run`."""

    def resized(self, run: Run, chunks: int) -> None:  # noqa: B027
        """`run` has gained this many resident chunks, or lost them if negative."""

    def forgotten(self, run: Run, now: float) -> None:  # noqa: B027
        """`run` has left the history."""

    def step(self, now: float) -> None:  # noqa: B027
        """For a millisecond of upkeep, in each step but most of those that only decode."""
