import pytest
from acme_kv.handler import AcmeHandler
from acme_kv.policy import OldestFirst

from vllm_kv_offload_plugin.testing import HandlerContract, PolicyContract, TierContract


class TestHandler(HandlerContract):
    handler_class = AcmeHandler  # Set `device` to run it on the accelerator.


class TestPolicy(PolicyContract):
    policy_class = OldestFirst


class TestTier(TierContract):
    @pytest.fixture
    def settings(self, tmp_path):
        return {"type": "sqlite", "path": str(tmp_path / "kv.db")}
