"""A manager of the user's own that admits everything. It should cost no hit."""

import sys

from vllm_kv_offload_plugin import (
    CacheView,
    Keys,
    KVGroup,
    OffloadingManager,
    OffloadingSpec,
    Purpose,
    ReqContext,
)


class AdmitsAll(OffloadingManager):
    def admit(self, keys: Keys, context: ReqContext, *, purpose: Purpose = Purpose.DEVICE) -> int:
        return sys.maxsize


class AdmitsAllSpec(OffloadingSpec):
    def create_manager(self, group: KVGroup, cache: CacheView) -> OffloadingManager:
        return AdmitsAll(group, cache)
