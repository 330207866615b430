"""The connector's extension point: what builds the managers and the transfer handler."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .cache.groups import KVGroup, KVLayout
from .cache.manager import OffloadingManager
from .cache.policies import POLICIES
from .cache.policies.base import Policy
from .cache.view import CacheView
from .config import Settings
from .discovery import ExtensionPoint

if TYPE_CHECKING:
    from .handlers.handler import TransferHandler
    from .handlers.pages import DevicePages
    from .handlers.pool import HostPool


class OffloadingSpec:
    """The default spec. Subclass it and override what differs.

    One instance is made in the scheduler, and one in each worker.
    """

    def __init__(self, settings: Settings, layout: KVLayout) -> None:
        self.settings = settings
        self.layout = layout

    def create_manager(self, group: KVGroup, cache: CacheView) -> OffloadingManager:
        """Called in the scheduler, once for each group. All groups share `cache`."""
        return OffloadingManager(group, cache)

    def create_handler(self, pages: DevicePages, pool: HostPool) -> TransferHandler:
        """Called once in each worker.

        If this raises, or the handler fails its round trip, the plain torch one is used.
        """
        from .handlers import handler_class_for

        return handler_class_for(pages.device)(pages, pool)


_SPECS = ExtensionPoint(
    base=OffloadingSpec,
    built_in={"CPUOffloadingSpec": OffloadingSpec, "TieringOffloadingSpec": OffloadingSpec},
    entry_point_group="vllm_kv_offload_plugin.specs",
    name_setting="spec_name",
    module_setting="spec_module_path",
)
_POLICIES = ExtensionPoint(
    base=Policy,
    built_in=POLICIES,
    entry_point_group="vllm_kv_offload_plugin.policies",
    name_setting="eviction_policy",
    module_setting="cache_policy_module_path",
)


def find_policy(name: str, module_path: str | None) -> type[Policy]:
    return _POLICIES.find(name, module_path)


def find_spec(settings: Settings) -> type[OffloadingSpec]:
    return _SPECS.find(settings.spec_name, settings.spec_module_path)
