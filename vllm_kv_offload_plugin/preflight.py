"""The checks that need no model. An engine's start and `kv-offload check` both make them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .config import Settings
from .scheduler.tenants import tenants_by_salt
from .spec import find_policy, find_spec
from .storage import create_tiers, label
from .storage.encryption import secrets_of
from .storage.tier import Tier


def read_settings(values: Mapping[str, Any]) -> tuple[Settings, list[Tier]]:
    """Raises ConfigError for whatever must stop the start."""
    settings = Settings.parse(values)
    find_spec(settings)
    find_policy(settings.eviction_policy, settings.cache_policy_module_path)
    tenants_by_salt(settings)
    tiers = create_tiers(settings.secondary_tiers)
    for tier in tiers:
        secrets_of(tier)
    return settings, tiers


def mistakes(settings: Settings, tiers: Sequence[Tier]) -> Iterator[tuple[str, str]]:
    """What is probably a missing mount or a typo, although an engine can run with it.

    Each is the name of a setting or a tier, and then the cause and the fix.
    """
    if settings.record_trace:
        folder = Path(os.path.expanduser(settings.record_trace)).parent  # noqa: PTH111
        if not os.path.isdir(folder):  # noqa: PTH112  Unlike pathlib, these two never raise.
            yield "record_trace", f"There is no folder {str(folder)!r}. Make it, or fix the path."
    for position, tier in enumerate(tiers):
        if obstacle := tier.obstacle():
            yield f"tier {label(position, tier)}", obstacle
