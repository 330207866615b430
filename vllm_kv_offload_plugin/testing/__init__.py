"""Contract suites for handlers, managers, policies and tiers of your own. They need pytest.

The names below are public. Each is imported on first use, since only one needs torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .handlers import HandlerContract
    from .managers import ManagerContract
    from .policies import PolicyContract
    from .tiers import TierContract

__all__ = ["HandlerContract", "ManagerContract", "PolicyContract", "TierContract"]

_HOMES = {
    "HandlerContract": "handlers",
    "ManagerContract": "managers",
    "PolicyContract": "policies",
    "TierContract": "tiers",
}

pytest.register_assert_rewrite(*(f"{__name__}.{home}" for home in _HOMES.values()))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
