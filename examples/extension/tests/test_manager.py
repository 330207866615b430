from acme_kv.manager import InteractiveOnly

from vllm_kv_offload_plugin.testing import ManagerContract


class TestManager(ManagerContract):
    manager_class = InteractiveOnly
