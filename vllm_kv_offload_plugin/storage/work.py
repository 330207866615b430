"""The plain data in which work for a tier is ordered and reported."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeVar

# A read is split into jobs, which run side by side, and of which the first can be used alone.
READ_JOB_BYTES = 16 << 20

T = TypeVar("T")


class Lane(Enum):
    """Each has its own threads, so that no job queues behind one of another lane."""

    PROBE = "probe"
    READ = "read"
    WRITE = "write"


class Part(NamedTuple):
    """Consecutive blocks of one group, and their frames in the pool."""

    group: int
    blocks: range
    frames: Sequence[int]
    extent: range
    """All the blocks that were cut into plain records together."""


RecordName = tuple[int, int, int, bytes, bytes]
"""A group, a start, an end, keys, and an author.

For a plain record, these are blocks and the last chunk's key. For full attention, they are chunks
from a multiple of `pack_chunks` up to the next at most, and the keys of all.
"""


class Search(NamedTuple):
    """What a probe asks about a request, in chunks."""

    chunks: int
    dense_from: int
    """RAM has the attention KV up to here."""
    wanted: range
    """The ends that would lengthen its hit."""
    request_tokens: int


class Holdings(NamedTuple):
    """How much of a request a tier has, in chunks."""

    dense_end: int
    """How far the full-attention groups reach."""
    points: frozenset[int] | None
    """Ends for which the other groups have their windows and states. None if there are none."""

    def shared_with(self, other: "Holdings") -> "Holdings":
        points = self.points if other.points is None else other.points
        if self.points is not None and points is not None:
            points &= self.points
        return Holdings(min(self.dense_end, other.dense_end), points)

    def end(self, limit: int) -> int:
        """The last chunk boundary up to `limit` from which the request could resume."""
        reach = min(self.dense_end, limit)
        if self.points is None:
            return reach
        return max((point for point in self.points if point <= reach), default=0)


@dataclass(slots=True)
class Progress:
    """Shared between a job's thread and the one that reports on it."""

    size: int = 0
    blocks: int = 0
    """How many of a read's first blocks are verified."""
    bad_records: int = 0
    dropped_records: int = 0
    first_missing: int = 1 << 62
    """After a write: a chunk below which the tier has all the attention KV that it was given."""
    missing: dict[int, int] = field(default_factory=dict)
    """By the position of an audit's name: the chunk from which the tier lacks it."""
    usage: tuple[int, int] | None = None
    listed: bytes | None = None
    """The list that was asked for, if the tier has one that is news."""


class TierDetail(NamedTuple):
    """In the report of a worker that took part. The others have no say in the result."""

    progress: Progress
    holdings: Holdings | None = None
    is_up: bool = False


def in_batches(
    items: Iterable[T], most: int, size_of: Callable[[T], int], most_bytes: float
) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= most_bytes or len(batch) == most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
