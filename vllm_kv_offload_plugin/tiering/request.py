"""What the choosers of transfers know of a request."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..cache.context import ReqContext
from ..cache.groups import KVGroup
from ..cache.keys import Keys
from ..observe.breakdown import Breakdown
from ..observe.events import Origin


class Owner(NamedTuple):
    """The request whose KV a transfer moves. This may outlive it."""

    context: ReqContext
    keys: Keys
    origin: Origin | None
    breakdown: Breakdown


class Stretch(NamedTuple):
    """Consecutive blocks of one group of a request."""

    group: KVGroup
    blocks: range
    on_device: Sequence[Any] = ()
    """The device's blocks for them, or for as many of the last as it has."""
    extent: range = range(0)
    """For a tier: all the blocks that are cut into records together."""
    tier: int = 0
    """For a read: the position of the first tier to try."""

    def device_blocks(self, blocks: range) -> Sequence[Any]:
        if blocks == self.blocks:
            return self.on_device
        first = self.blocks.stop - len(self.on_device)
        return self.on_device[max(blocks.start - first, 0) : max(blocks.stop - first, 0)]

    def part(self, blocks: range) -> "Stretch":
        return Stretch(self.group, blocks, self.device_blocks(blocks), self.extent, self.tier)


class TierRequest(Protocol):
    context: ReqContext
    breakdown: Breakdown
    awaits_prefill: bool
    """Whether another engine has just computed its prompt, and may still be writing it."""

    @property
    def length(self) -> int:
        """Its tokens so far."""

    def owner(self) -> Owner: ...

    def device_hit(self) -> int:
        """The tokens that the device's own cache has for it now."""

    def loadable_tokens(self) -> int:
        """Where its hit may end at most. 0 if it may load nothing."""

    def may_load_from(self, locality: str | None) -> bool: ...
