"""What the scheduler half asks of a tier, and what each worker answers."""

from typing import NamedTuple

from ...cache.keys import Keys
from ...storage.adapters import Adapter
from ...storage.mover import Part, Progress
from ...storage.probe import Holdings


class Probe(NamedTuple):
    chunks: int
    dense_from: int
    wanted: range


class Read(NamedTuple):
    part: Part


class Write(NamedTuple):
    parts: list[Part]
    used_ns: int


RecordName = tuple[int, int, int, bytes]
"""The arguments of `Catalog.key`."""


class Audit(NamedTuple):
    names: list[RecordName]


Task = Probe | Read | Write | Audit


class TierOrder(NamedTuple):
    job_id: int
    tier: int
    keys: Keys
    adapter: Adapter | None
    task: Task


class TierDetail(NamedTuple):
    """From a worker that took part. The others have no say in the result."""

    progress: Progress
    holdings: Holdings | None
    is_up: bool
