"""The checks that need no model. An engine's start and `kv-offload check` both make them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .config import ConfigError, Settings
from .scheduler.tenants import tenants_by_salt
from .spec import find_policy, find_spec
from .storage import create_tiers, label
from .storage.encryption import secrets_of
from .storage.tier import Tier

# No model's block is smaller.
_SMALLEST_SIZE = 4096


def read_settings(values: Mapping[str, Any]) -> tuple[Settings, list[Tier]]:
    """Raises ConfigError for whatever must stop the start."""
    settings = Settings.parse(values)
    find_spec(settings)
    find_policy(settings.eviction_policy, settings.cache_policy_module_path)
    tenants_by_salt(settings)
    tiers = create_tiers(settings.secondary_tiers)
    for tier in tiers:
        secrets_of(tier)
    for name, size in _sizes(settings, tiers):
        if size and size < _SMALLEST_SIZE:
            raise ConfigError(
                f"{name} is {size} bytes, too small for one block of any model. A number alone is "
                f'in bytes: add the unit that you mean, as in "{size}GiB".'
            )
    return settings, tiers


def _sizes(settings: Settings, tiers: Sequence[Tier]) -> Iterator[tuple[str, int | None]]:
    for name in (
        "cpu_bytes_to_use",
        "record_trace_max_bytes",
        "sync_load_budget_bytes",
        "max_pinned_bytes",
    ):
        yield name, getattr(settings, name)
    yield from ((f"The quota of {name!r}", size) for name, size in settings.tenant_quotas.items())
    yield from (("max_write_bytes_per_day", t.settings.max_write_bytes_per_day) for t in tiers)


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
