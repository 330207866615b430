"""Eviction policies. One instance serves all groups."""

from .arc import ArcPolicy
from .base import Policy
from .hazard import HazardPolicy
from .lru import LruPolicy

POLICIES: dict[str, type[Policy]] = {"hazard": HazardPolicy, "lru": LruPolicy, "arc": ArcPolicy}
