"""A tier on Valkey or Redis."""

from .tier import ValkeyTier

__all__ = ["ValkeyTier"]
