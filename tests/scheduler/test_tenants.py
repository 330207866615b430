import pytest

from vllm_kv_offload_plugin import ConfigError
from vllm_kv_offload_plugin.config import Settings
from vllm_kv_offload_plugin.scheduler.tenants import tenant_of, tenants_by_salt

A, B = "a" * 16, "b" * 15 + "="
SETTINGS = Settings(cpu_bytes_to_use=9, tenant_salts_env="SALTS", tenant_quotas={"search": 1})


def test_tenant_is_known_by_its_salt_alone(monkeypatch):
    monkeypatch.setenv("SALTS", f"search={A}, chat={B}\n")
    tenants = tenants_by_salt(SETTINGS)
    salts = [A, f"{A}:user 7", B, A[1:], A + "a", "search", "", None]
    assert [tenant_of(salt, tenants) for salt in salts] == ["search"] * 2 + ["chat"] + [None] * 5


@pytest.mark.parametrize(
    "value",
    ["", A, f"={A}", "search=short", f"search={A}:1", f"search={A},chat={A}", f"chat={A}"],
)
def test_bad_salts_stop_the_start_and_are_not_shown(monkeypatch, value):
    monkeypatch.setenv("SALTS", value)
    with pytest.raises(ConfigError, match="SALTS") as error:
        tenants_by_salt(SETTINGS)
    assert A not in str(error.value)
