"""What the tiers' planners know of a request."""

from typing import Protocol

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..observe.events import Origin
from ..storage.work import Adapter


class TierRequest(Protocol):
    context: ReqContext
    awaits_prefill: bool
    """Whether another engine has just computed its prompt, and may still be writing it."""

    @property
    def adapter(self) -> Adapter | None: ...

    @property
    def length(self) -> int:
        """Its tokens so far."""

    def current_keys(self) -> Keys: ...

    def origin(self) -> Origin | None: ...

    def device_hit(self) -> int:
        """The tokens that the device's own cache has for it now."""

    def loadable_tokens(self) -> int:
        """Where its hit may end at most. 0 if it may load nothing."""

    def may_load_from(self, locality: str | None) -> bool: ...
