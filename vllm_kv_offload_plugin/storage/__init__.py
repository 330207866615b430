"""Tiers slower than RAM. They see keys and buffers, and need neither torch nor vLLM."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..config import ConfigError
from ..discovery import ExtensionPoint
from .fs import FsTier
from .s3 import S3Tier
from .tier import Tier
from .valkey import ValkeyTier

_TIERS: ExtensionPoint[Tier] = ExtensionPoint(
    base=Tier,
    built_in={"fs": FsTier, "valkey": ValkeyTier, "s3": S3Tier},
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
        tier_class = _TIERS.find(name, module_path or None)
        tiers.append(tier_class(tier_class.Settings.parse(entry, where)))
    return tiers


def label(position: int, tier: Tier) -> str:
    """As vLLM's own connector names tiers in its metrics."""
    return f"{position + 1}:{tier.settings.type}"
