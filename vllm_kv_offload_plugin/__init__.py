"""Keeps vLLM's KV cache in host RAM and storage, and loads it back instead of recomputing it.

The names below and those of `testing` are the public interface. All other modules are private.
They are imported on first use, so importing the package imports neither torch nor vLLM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache.context import Purpose, ReqContext
    from .cache.groups import Kind, KVGroup, KVLayout
    from .cache.host_cache import Sighting, Slots
    from .cache.keys import Keys
    from .cache.manager import OffloadingManager
    from .cache.policies.base import Policy
    from .cache.prefixes.tree import Run
    from .cache.view import CacheView
    from .config import ConfigError, Settings
    from .connector import KVOffloadConnector
    from .connector import KVOffloadConnector as OffloadingConnector
    from .handlers.handler import Copy, CopyResult, TransferHandler
    from .handlers.pages import DevicePages
    from .handlers.pool import HostPool
    from .spec import OffloadingSpec
    from .storage.tier import Listing, Record, Tier, TierSettings

__all__ = [
    "CacheView",
    "ConfigError",
    "Copy",
    "CopyResult",
    "DevicePages",
    "HostPool",
    "KVGroup",
    "KVLayout",
    "KVOffloadConnector",
    "Keys",
    "Kind",
    "Listing",
    "OffloadingConnector",
    "OffloadingManager",
    "OffloadingSpec",
    "Policy",
    "Purpose",
    "Record",
    "ReqContext",
    "Run",
    "Settings",
    "Sighting",
    "Slots",
    "Tier",
    "TierSettings",
    "TransferHandler",
]

_HOMES = {
    "CacheView": ".cache.view",
    "ConfigError": ".config",
    "Copy": ".handlers.handler",
    "CopyResult": ".handlers.handler",
    "DevicePages": ".handlers.pages",
    "HostPool": ".handlers.pool",
    "KVGroup": ".cache.groups",
    "KVLayout": ".cache.groups",
    "KVOffloadConnector": ".connector",
    "Keys": ".cache.keys",
    "Kind": ".cache.groups",
    "Listing": ".storage.tier",
    "OffloadingManager": ".cache.manager",
    "OffloadingSpec": ".spec",
    "Policy": ".cache.policies.base",
    "Purpose": ".cache.context",
    "Record": ".storage.tier",
    "ReqContext": ".cache.context",
    "Run": ".cache.prefixes.tree",
    "Settings": ".config",
    "Sighting": ".cache.host_cache",
    "Slots": ".cache.host_cache",
    "Tier": ".storage.tier",
    "TierSettings": ".storage.tier",
    "TransferHandler": ".handlers.handler",
}


def __getattr__(name: str) -> Any:
    if name == "OffloadingConnector":
        name = "KVOffloadConnector"
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
