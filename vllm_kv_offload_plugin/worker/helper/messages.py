"""What a worker and its helper tell each other. Orders and reports travel as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...cache.groups import KVLayout
from ...storage.access import RecordLayout
from ...storage.tier import Buffer, Tier, TierSettings
from ...tiering.tasks import TierOrder


class Start(NamedTuple):
    tier_class: type[Tier]
    settings: TierSettings
    name: str
    layout: KVLayout
    pool_fd: int
    log_level: int


class Opened(NamedTuple):
    is_open: bool
    refusal: str | None = None
    """The message of a `ConfigError`."""


class Use(NamedTuple):
    """Record layouts without their pool, which the helper maps for itself."""

    layouts: list[Any]

    @classmethod
    def of(cls, layouts: Sequence[RecordLayout]) -> "Use":
        return cls(
            [
                ([(name, type(p), p.arguments) for name, p in slices], *rest)
                for slices, *rest in layouts
            ]
        )

    def in_pool(self, pool: Buffer) -> list[RecordLayout]:
        return [
            RecordLayout([(name, kind(pool, *own)) for name, kind, own in slices], *rest)
            for slices, *rest in self.layouts
        ]


class Submit(NamedTuple):
    order: TierOrder
    timeout_s: float


class Close(NamedTuple):
    flush_s: float


class Log(NamedTuple):
    level: int
    text: str
