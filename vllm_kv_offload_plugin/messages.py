"""What the scheduler half and the worker half tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .cache.budget import PoolPlan
from .handlers.handler import Copy
from .jobs import Report
from .storage.format.catalog import Namespace
from .tiering.tasks import TierOrder
from .vllm.protocols import Lora


class MediaSettings(NamedTuple):
    algorithm: str = "sha256"
    digest: bytes = b""
    """Of all that processes images, audio and video in this engine."""


@dataclass(frozen=True)
class Handshake:
    plan: PoolPlan
    handler: str | None
    worker_count: int
    stored_chunk_bytes: int = 0
    """With tiers: the most that a chunk of one group of full attention has in any record."""
    checks_weights: bool = False
    media: MediaSettings = MediaSettings()  # noqa: RUF009


class LoadOrder(NamedTuple):
    job_id: int
    request_id: str | None
    """The request that vLLM may go on with once it has ended."""
    copies: list[Copy] | None
    """None if the tokens that vLLM settled on can't be loaded: the load then fails."""
    is_in_step: bool = False
    """Whether it precedes this step's forward pass."""


class StoreOrder(NamedTuple):
    job_id: int
    copies: list[Copy]


class CheckWeights(NamedTuple):
    job_id: int
    reads_every_byte: bool
    """Or else only if a sample differs."""
    renames: bool
    """Whether the tier orders from this step on are for the weights that are found."""


class FoundWeights(NamedTuple):
    """One worker's answer."""

    rank: int
    fingerprint: Namespace | None
    has_changed: bool
    """Since the last check that renamed."""
    outdated_media: frozenset[str]
    """The ids of the items for which vLLM still has what earlier weights encoded."""


class RenameRecords(NamedTuple):
    """Ends a check that renames, where there are several ranks."""

    job_id: int
    fingerprints: Sequence[Namespace | None]


class CheckAdapter(NamedTuple):
    job_id: int
    lora: Lora


Check = CheckWeights | RenameRecords | CheckAdapter
BASE_WEIGHTS = 0
"""Stands for the model among the ids of adapters, which start at 1."""


@dataclass(frozen=True)
class Orders:
    """One step's new jobs. Every worker gets all of them, and reports on each."""

    loads: Sequence[LoadOrder] = ()
    stores: Sequence[StoreOrder] = ()
    tier_orders: Sequence[TierOrder] = ()
    checks: Sequence[Check] = ()
    only_waits: bool = False
    """No request can run until some job has ended, so workers may wait a moment for that."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Most steps have no orders, and send only this name."""
        return "NO_ORDERS" if self is NO_ORDERS else (Orders, tuple(vars(self).values()))


NO_ORDERS = Orders()
POOL_JOB = -1
"""With `async_init`, each worker reports on this, unasked, once its pool is ready."""


@dataclass
class Reports:
    reports: list[Report]
    changed: Sequence[int] = ()
    """The weights and adapters that were found changed, though no check had asked."""

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.reports + other.reports, [*self.changed, *other.changed])
