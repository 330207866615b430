"""Keeps vLLM's KV cache in host RAM and storage, and loads it back instead of recomputing it.

The names below and those of `testing` are the public interface. All other modules are private.
They are imported on first use, so importing the package imports neither torch nor vLLM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache.context import ReqContext
    from .cache.manager import OffloadingManager
    from .cache.policies.base import Policy
    from .cache.tree import Run
    from .config import ConfigError
    from .connector.connector import KVOffloadConnector
    from .connector.connector import KVOffloadConnector as OffloadingConnector
    from .spec import OffloadingSpec
    from .storage.tier import Listing, Record, Tier, TierSettings
    from .transfer.handler import Copy, CopyResult, TransferHandler
    from .transfer.pages import DevicePages
    from .transfer.pool import HostPool

__all__ = [
    "ConfigError",
    "Copy",
    "CopyResult",
    "DevicePages",
    "HostPool",
    "KVOffloadConnector",
    "Listing",
    "OffloadingConnector",
    "OffloadingManager",
    "OffloadingSpec",
    "Policy",
    "Record",
    "ReqContext",
    "Run",
    "Tier",
    "TierSettings",
    "TransferHandler",
]

_HOMES = {
    "ConfigError": ".config",
    "Copy": ".transfer.handler",
    "CopyResult": ".transfer.handler",
    "DevicePages": ".transfer.pages",
    "HostPool": ".transfer.pool",
    "KVOffloadConnector": ".connector.connector",
    "OffloadingManager": ".cache.manager",
    "OffloadingSpec": ".spec",
    "Policy": ".cache.policies.base",
    "ReqContext": ".cache.context",
    "Listing": ".storage.tier",
    "Record": ".storage.tier",
    "Run": ".cache.tree",
    "Tier": ".storage.tier",
    "TierSettings": ".storage.tier",
    "TransferHandler": ".transfer.handler",
}


def __getattr__(name: str) -> Any:
    if name == "OffloadingConnector":
        name = "KVOffloadConnector"
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
