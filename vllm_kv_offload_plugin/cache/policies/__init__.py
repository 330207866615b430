"""Eviction policies. One instance serves all groups."""

from .arc import ArcPolicy
from .base import Policy
from .lru import LruPolicy

POLICIES: dict[str, type[Policy]] = {"lru": LruPolicy, "arc": ArcPolicy}
