from vllm_kv_offload_plugin import OffloadingManager
from vllm_kv_offload_plugin.cache.policies import ArcPolicy, HazardPolicy, LruPolicy
from vllm_kv_offload_plugin.testing import ManagerContract, PolicyContract


class TestManager(ManagerContract):
    manager_class = OffloadingManager


class TestHazard(PolicyContract):
    policy_class = HazardPolicy


class TestLru(PolicyContract):
    policy_class = LruPolicy


class TestArc(PolicyContract):
    policy_class = ArcPolicy
