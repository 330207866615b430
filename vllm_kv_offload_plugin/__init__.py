"""Keeps vLLM's KV cache in host RAM and storage, and loads it back instead of recomputing it.

The names below are the public interface. Every module under this one is private.
They are imported on first use, so importing the package imports neither torch nor vLLM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache.context import ReqContext
    from .cache.manager import OffloadingManager
    from .cache.policies.base import Policy
    from .connector.connector import KVOffloadConnector
    from .connector.connector import KVOffloadConnector as OffloadingConnector
    from .spec import OffloadingSpec
    from .storage.tier import Record, Tier, TierSettings
    from .transfer.handler import Copy, CopyResult, TransferHandler

__all__ = [
    "Copy",
    "CopyResult",
    "KVOffloadConnector",
    "OffloadingConnector",
    "OffloadingManager",
    "OffloadingSpec",
    "Policy",
    "Record",
    "ReqContext",
    "Tier",
    "TierSettings",
    "TransferHandler",
]

_HOMES = {
    "Copy": ".transfer.handler",
    "CopyResult": ".transfer.handler",
    "KVOffloadConnector": ".connector.connector",
    "OffloadingManager": ".cache.manager",
    "OffloadingSpec": ".spec",
    "Policy": ".cache.policies.base",
    "ReqContext": ".cache.context",
    "Record": ".storage.tier",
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
