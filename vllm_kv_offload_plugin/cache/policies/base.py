"""What the cache asks of an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..context import ReqContext
from ..tree import Run


class Policy(ABC):
    """Chooses which run gives up its tail. It changes nothing in a run but its `note`.

    Only candidates can be chosen: resident runs that no request uses and that have nothing
    resident below them. So no policy can evict what is in use, or leave a hole in a prefix.
    """

    def __init__(self, capacity_chunks: int) -> None:
        self.history_chunks = 0
        """How many chunks the tree should remember beyond the resident ones."""

    def observe(self, path: Sequence[Run], context: ReqContext, now: float) -> None:  # noqa: B027
        """See a request once, device hits included, before its runs count the sighting."""

    def resized(self, run: Run, chunks: int) -> None:  # noqa: B027
        """`run` has gained this many resident chunks, or lost them if negative."""

    @abstractmethod
    def add_candidate(self, run: Run) -> None:
        """`run` is a candidate, and may have been one already."""

    @abstractmethod
    def remove_candidate(self, run: Run) -> None:
        """`run` is not a candidate, and may never have been one."""

    @abstractmethod
    def victim(self, newcomer: Run, now: float) -> Run | None:
        """The candidate that makes room for `newcomer`, or None to decline the store."""
