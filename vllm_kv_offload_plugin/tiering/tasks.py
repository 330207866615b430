"""What the scheduler half asks of a tier, and what each worker answers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ..cache.authors import NOBODY
from ..cache.keys import Keys
from ..storage.work import Holdings, Lane, Part, RecordName, Search

if TYPE_CHECKING:
    from ..storage.access import TierAccess


class Task(ABC):
    """The workers' part of a job. It is pickled, and runs on one of a tier's threads."""

    lane: ClassVar[Lane]

    @abstractmethod
    def run(self, tier: TierAccess) -> Holdings | None: ...

    def concerns(self, groups: Container[int]) -> bool:
        """Whether a worker with layers of only these groups has anything to do."""
        return True


@dataclass
class Probe(Task):
    lane = Lane.PROBE
    search: Search

    def run(self, tier: TierAccess) -> Holdings:
        return tier.probe(self.search)


@dataclass
class Read(Task):
    lane = Lane.READ
    part: Part

    def run(self, tier: TierAccess) -> None:
        tier.read(self.part)

    def concerns(self, groups: Container[int]) -> bool:
        return self.part.group in groups


@dataclass
class Write(Task):
    lane = Lane.WRITE
    parts: list[Part]
    used_ns: int
    most_bytes: float = math.inf
    """For each worker."""

    def run(self, tier: TierAccess) -> None:
        tier.write(self.parts, self.used_ns, self.most_bytes)


@dataclass
class Audit(Task):
    lane = Lane.READ
    names: list[RecordName]

    def run(self, tier: TierAccess) -> None:
        tier.find_missing(self.names)


@dataclass
class ReadList(Task):
    lane = Lane.READ
    name: str
    known_head: bytes

    def run(self, tier: TierAccess) -> None:
        tier.read_list(self.name, self.known_head)


@dataclass
class WriteList(Task):
    lane = Lane.WRITE
    name: str
    content: bytes
    used_ns: int

    def run(self, tier: TierAccess) -> None:
        tier.write_list(self.name, self.content, self.used_ns)


class TierOrder(NamedTuple):
    job_id: int
    tier: int
    keys: Keys
    task: Task
    author: bytes = NOBODY
