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


class TierOrder(NamedTuple):
    job_id: int
    tier: int
    keys: Keys
    adapter: Adapter | None
    task: Probe | Read | Write


class TierDetail(NamedTuple):
    """From a worker that took part. The others have no say in the result."""

    progress: Progress
    holdings: Holdings | None
    is_up: bool
