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
    "cache.context": ["Purpose", "ReqContext"],
    "cache.groups": ["KVGroup", "KVLayout", "Kind"],
    "cache.host_cache": ["Sighting", "Slots"],
    "cache.keys": ["Keys"],
    "cache.manager": ["OffloadingManager"],
    "cache.policies.base": ["Policy"],
    "cache.prefixes.tree": ["Run"],
    "cache.view": ["CacheView"],
    "config": ["ConfigError", "Settings"],
    "connector": ["KVOffloadConnector"],
    "handlers.handler": ["Copy", "CopyResult", "TransferHandler"],
    "handlers.pages": ["DevicePages"],
    "handlers.pool": ["HostPool"],
    "spec": ["OffloadingSpec"],
    "storage.tier": ["Listing", "Record", "Tier", "TierSettings"],
}


def __getattr__(name: str) -> Any:
    if name == "OffloadingConnector":
        name = "KVOffloadConnector"
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
