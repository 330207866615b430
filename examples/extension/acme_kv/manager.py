"""Keeps the KV of batch jobs out of RAM, whether it was just computed or lies in a tier."""

from vllm_kv_offload_plugin import (
    CacheView,
    Keys,
    KVGroup,
    OffloadingManager,
    OffloadingSpec,
    Purpose,
    ReqContext,
)


class InteractiveOnly(OffloadingManager):
    def admit(self, keys: Keys, context: ReqContext, *, purpose: Purpose = Purpose.DEVICE) -> int:
        return 0 if context.tenant == "batch" else super().admit(keys, context, purpose=purpose)


class InteractiveOnlySpec(OffloadingSpec):
    def create_manager(self, group: KVGroup, cache: CacheView) -> OffloadingManager:
        return InteractiveOnly(group, cache)
