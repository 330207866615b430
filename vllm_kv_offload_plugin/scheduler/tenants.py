"""Knows a tenant by its `cache_salt`: a secret of the gateway's, which no client can claim."""

import os
import re

from ..config import ConfigError, Settings

_SHORTEST_SALT = 16


def tenants_by_salt(settings: Settings) -> dict[str, str] | None:
    """None if requests may name their own tenants."""
    if (variable := settings.tenant_salts_env) is None:
        return None
    pairs = [item.partition("=") for item in re.findall(r"[^\s,]+", os.environ.get(variable, ""))]
    tenants = {salt: name for name, _, salt in pairs}
    is_sound = all(name and len(s) >= _SHORTEST_SALT and ":" not in s for name, _, s in pairs)
    if not (pairs and is_sound and len(tenants) == len(pairs)):
        raise ConfigError(
            f"tenant_salts_env names {variable}, which must hold TENANT=SALT pairs with commas "
            f"between them. Each salt must be different, have {_SHORTEST_SALT} characters or "
            "more, and no colon. Make one with: openssl rand -hex 16"
        )
    if lacking := settings.tenant_quotas.keys() - tenants.values():
        raise ConfigError(f"{variable} has no salt for the tenant {min(lacking)!r}. Add one.")
    return tenants


def tenant_of(salt: str | None, tenants: dict[str, str]) -> str | None:
    """What follows a colon is the gateway's own, as to keep a tenant's users apart."""
    return tenants.get((salt or "").partition(":")[0])
