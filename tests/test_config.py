import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_kv_offload_plugin as plugin
from vllm_kv_offload_plugin.config import ConfigError, Settings
from vllm_kv_offload_plugin.preflight import read_settings
from vllm_kv_offload_plugin.spec import find_policy, find_spec


def parse(**values):
    return Settings.parse({"cpu_bytes_to_use": 1 << 20, **values})


@pytest.mark.parametrize(
    ("value", "size"),
    [
        (1000, 1000),
        (1e9, 10**9),
        ("1e9", 10**9),
        ("64GiB", 64 << 30),
        (" 64 gib ", 64 << 30),
        ("64Gi", 64 << 30),
        ("64G", 64 << 30),
        ("64g", 64 * 10**9),
        ("1.5T", 3 << 39),
        ("1.5TB", 1_500_000_000_000),
        ("0.5KiB", 512),
        ("100B", 100),
    ],
)
def test_sizes(value, size):
    assert parse(cpu_bytes_to_use=value).cpu_bytes_to_use == size


@pytest.mark.parametrize(
    "value", [0, -1, 0.5, True, None, "", "lots", "9e99", "1,5GB", float("inf"), float("nan"), [1]]
)
def test_bad_sizes(value):
    with pytest.raises(ConfigError, match=r'cpu_bytes_to_use: .* is not a size.*"64GiB"'):
        parse(cpu_bytes_to_use=value)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"store_treshold": 2},
            "'store_treshold' is not a setting. Did you mean 'store_threshold'?",
        ),
        ({"zzz": 2}, "The settings are: cpu_bytes_to_use, "),
        ({"blocks_per_chunk": 2, "block_size": 64}, "both set the chunk size. Keep one"),
        ({"blocks_per_chunk": 0}, "blocks_per_chunk: Input should be greater than or equal to 1"),
        ({"store_threshold": True}, "store_threshold: expected a number"),
        ({"tenant_quotas": {"a": "1MiB", "b": 1}}, "add up to more than cpu_bytes_to_use"),
        ({"priority_range": [1, 3]}, "include the default, 0"),
        ({"lookup_timeout_s": float("inf")}, "lookup_timeout_s: Input should be a finite number"),
    ],
)
def test_bad_settings_name_the_cause_and_the_fix(values, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse(**values)


def read(*tiers, **values):
    return read_settings({"cpu_bytes_to_use": "1G", "secondary_tiers": list(tiers), **values})


def test_built_in_names_in_any_case():
    fs = {"type": "FS", "root_dir": "kv", "access_mode": "Read", "locality": "local"}
    settings, (tier,) = read(
        fs, eviction_policy="LRU", access_mode="WRITE", spec_name="cpuoffloadingspec"
    )
    assert find_policy(settings.eviction_policy, None) is find_policy("lru", None)
    assert (settings.access_mode, find_spec(settings)) == ("write", plugin.OffloadingSpec)
    own = tier.settings
    assert (own.type, own.access_mode, own.locality) == ("fs", "read", "LOCAL")


@pytest.mark.parametrize("variable", ["$KV", "${KV}", "$(KV)"])
@pytest.mark.parametrize(
    "settings",
    [
        '{"record_trace": "%s/trace"}',
        '{"secondary_tiers": [{"type": "fs", "root_dir": "/mnt/%s"}]}',
        '{"secondary_tiers": [{"type": "valkey", "url": "valkey://:hunter2@%s:6379"}]}',
        '{"secondary_tiers": [{"type": "s3", "bucket": "kv", "endpoint": "http://%s"}]}',
        '{"secondary_tiers": [{"type": "mooncake", "master": "%s:50051"}]}',
    ],
)
def test_variable_that_no_shell_expanded(settings, variable):
    with pytest.raises(ConfigError, match=re.escape(f"{variable} was not expanded")) as refusal:
        read(**json.loads(settings % variable))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("path", ["kv\0", "kv\ud800"], ids=ascii)
def test_path_that_cannot_be_named(path):
    with pytest.raises(ConfigError, match="root_dir"):
        read({"type": "fs", "root_dir": path})


def test_dollar_that_is_no_variable():
    valkey = {"type": "valkey", "url": "valkey://:pa$word@127.0.0.1"}
    assert len(read(valkey, {"type": "fs", "root_dir": "/mnt/share$/kv"})[1]) == 2


@pytest.mark.parametrize(
    "values",
    [
        {"cpu_bytes_to_use": 64},
        {"tenant_quotas": {"search": 64}},
        {"record_trace_max_bytes": "64"},
        {"sync_load_budget_bytes": 64},
        {"secondary_tiers": [{"type": "fs", "root_dir": "kv", "max_write_bytes_per_day": 64}]},
    ],
)
def test_size_that_lacks_its_unit_stops_the_start(values):
    with pytest.raises(ConfigError, match=r'is 64 bytes.* as in "64GiB"'):
        read(**values)


def test_misspelt_required_setting():
    with pytest.raises(ConfigError, match=r"is required.*Did you mean 'cpu_bytes_to_use'"):
        Settings.parse({"cpu_bytes": 1})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"spec_name": "Nope"}, "'Nope' is unknown. Choose one of: CPUOffloadingSpec"),
        ({"spec_name": "A", "spec_module_path": "absent"}, "No module named 'absent'"),
        ({"spec_name": "A", "spec_module_path": "json"}, "has no attribute 'A'"),
        (
            {"spec_name": "dumps", "spec_module_path": "json"},
            "must be a subclass of OffloadingSpec",
        ),
    ],
)
def test_bad_specs(values, message):
    with pytest.raises(ConfigError, match=message):
        find_spec(parse(**values))


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    table = manual.split("## Settings")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == set(Settings.model_fields)


def test_importing_the_package_imports_neither_torch_nor_vllm():
    code = "import sys; from vllm_kv_offload_plugin import OffloadingSpec; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "vllm"} & set(modules)


@pytest.mark.slow
def test_public_names():
    assert all(isinstance(getattr(plugin, name), type) for name in plugin.__all__)
    assert plugin.OffloadingConnector.__name__ == "KVOffloadConnector"


def test_links_in_the_docs_lead_somewhere():
    root = Path(__file__).parents[1]
    for page in (*root.glob("*.md"), *root.glob("docs/*.md")):
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text() if heading else "", re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not heading or heading in anchors, f"{page.name}: {file}#{heading}"
