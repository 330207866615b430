"""Tiers slower than RAM. They see keys and buffers, and need neither torch nor vLLM."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..config import ConfigError, Settings
from ..discovery import ExtensionPoint
from ..migration import REFUSED_TIERS
from .fs import FsTier
from .mooncake import MooncakeTier
from .obj import ObjTier
from .s3 import S3Tier
from .tier import Tier
from .valkey import ValkeyTier

_TIERS: ExtensionPoint[Tier] = ExtensionPoint(
    base=Tier,
    built_in={
        "fs": FsTier,
        "valkey": ValkeyTier,
        "s3": S3Tier,
        "obj": ObjTier,
        "mooncake": MooncakeTier,
    },
    entry_point_group="vllm_kv_offload_plugin.tiers",
    name_setting="The tier type",
    module_setting="module_path",
)


def create_tiers(entries: Sequence[Mapping[str, Any]]) -> list[Tier]:
    """Check `secondary_tiers`, and make its tiers. None of them is contacted yet."""
    tiers = []
    for position, entry in enumerate(entries):
        where = f"secondary_tiers[{position}]"
        name, module_path = entry.get("type"), entry.get("module_path")
        if not isinstance(name, str) or not isinstance(module_path, str | None):
            raise ConfigError(f'{where} needs a "type", such as "fs", "valkey" or "s3".')
        if (fix := REFUSED_TIERS.get(name.lower())) and not module_path:
            raise ConfigError(f"{where}: the {name} tier is not supported. {fix}.")
        tier_class = _TIERS.find(name, module_path or None)
        values = {**entry, "type": _TIERS.spelling(name, module_path)}
        tiers.append(tier_class(tier_class.Settings.parse(values, where)))
    return tiers


def ignored_settings(values: Mapping[str, Any], tiers: Sequence[Tier]) -> list[str]:
    """A sentence for each key of a valid `kv_connector_extra_config` that does nothing here."""
    ignored = Settings._ignored(values)
    for position, (entry, tier) in enumerate(
        zip(values.get("secondary_tiers", ()), tiers, strict=False)
    ):
        in_tier = tier.Settings._ignored(entry)
        ignored |= {f"secondary_tiers[{position}].{key}": why for key, why in in_tier.items()}
    return [f"{key} has no effect in KVOffloadConnector: {why}." for key, why in ignored.items()]


def label(position: int, tier: Tier) -> str:
    """As vLLM's own connector names tiers in its metrics."""
    return f"{position + 1}:{tier.settings.type}"
