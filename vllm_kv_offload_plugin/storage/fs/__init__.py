"""A tier on a file system: a local disk, a shared volume, or tmpfs."""

from .tier import FsTier

__all__ = ["FsTier"]
